import { existsSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import {
  freePort,
  HOST,
  serverFolder,
  serverUser,
  startServer,
} from '../../support/servers/server.mjs';

/** Debian's. The command on PATH would switch to the system's own user and folders. */
const RABBITMQ = '/usr/lib/rabbitmq/bin/rabbitmq-server';

export const hasRabbitMq = existsSync(RABBITMQ) || process.env.REQUIRE_SERVERS === 'all';

/** A new broker that shares nothing with another: it has its own name, ports, folder and epmd. */
export async function startRabbitMq() {
  const [port, nodePort, epmdPort] = [await freePort(), await freePort(), await freePort()];
  const epmd = await startServer({
    program: 'epmd',
    args: ['-d', '-address', HOST, '-port', String(epmdPort)],
    folder: serverFolder(),
    user: serverUser,
    ready: /epmd running/,
  });

  const folder = serverFolder();
  writeFileSync(join(folder, 'rabbitmq.conf'), `listeners.tcp.1 = ${HOST}:${port}\n`);
  const variables = {
    HOME: folder,
    ERL_EPMD_ADDRESS: HOST,
    ERL_EPMD_PORT: epmdPort,
    ERL_FLAGS: `-start_epmd false -kernel inet_dist_use_interface {${HOST.replaceAll('.', ',')}}`,
    RABBITMQ_NODENAME: `limiter-${port}@localhost`,
    RABBITMQ_DIST_PORT: nodePort,
    RABBITMQ_CONF_ENV_FILE: join(folder, 'rabbitmq-env.conf'),
    RABBITMQ_CONFIG_FILE: join(folder, 'rabbitmq.conf'),
    RABBITMQ_ADVANCED_CONFIG_FILE: join(folder, 'advanced.config'),
    RABBITMQ_ENABLED_PLUGINS_FILE: join(folder, 'plugins'),
    RABBITMQ_MNESIA_BASE: join(folder, 'data'),
    RABBITMQ_LOG_BASE: join(folder, 'log'),
    RABBITMQ_LOGS: '-',
    // The script then becomes the broker, so ending it leaves no child behind.
    RUNNING_UNDER_SYSTEMD: true,
  };
  const broker = await startServer({
    program: 'env',
    args: [...Object.entries(variables).map((pair) => pair.join('=')), RABBITMQ],
    folder,
    user: serverUser,
    ready: /Server startup complete/,
  }).catch(async (error) => {
    await epmd.stop();
    throw error;
  });
  return { url: `amqp://${HOST}:${port}`, stop: () => broker.stop().then(() => epmd.stop()) };
}
