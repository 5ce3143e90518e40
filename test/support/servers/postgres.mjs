import { execFile } from 'node:child_process';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import pg from 'pg';
import { env } from './programs.mjs';
import { freePort, HOST, serverFolder, serverUser, startServer } from './server.mjs';

const urlOf = (port) => `postgres://postgres@${HOST}:${port}/postgres`;

/**
 * A new PostgreSQL server that trusts every role.
 *
 * @param {{ settings?: Record<string, string | number> }} [options] Server settings. `fsync` is off
 * unless they turn it on.
 */
export async function startPostgres({ settings } = {}) {
  const folder = serverFolder();
  const initdb = ['-D', folder, '-U', 'postgres', '-A', 'trust', '-E', 'UTF8', '--no-sync'];
  await promisify(execFile)('initdb', initdb, { cwd: folder, env, ...serverUser });

  const port = await freePort();
  const url = urlOf(port);
  /** Runs one statement as the superuser, on a connection of its own, and gives its rows. */
  const query = async (sql, values) => {
    const client = new pg.Client(url);
    await client.connect();
    try {
      return (await client.query(sql, values)).rows;
    } finally {
      await client.end();
    }
  };
  const all = {
    port,
    listen_addresses: HOST,
    unix_socket_directories: '',
    fsync: 'off',
    ...settings,
  };
  const server = await startServer({
    program: 'postgres',
    args: ['-D', folder, ...Object.entries(all).map(([name, value]) => `--${name}=${value}`)],
    folder,
    ready: /ready to accept connections/,
    user: serverUser,
    crashSignal: 'SIGQUIT',
    childPids: async () => (await query('SELECT pid FROM pg_stat_activity')).map(({ pid }) => pid),
  });
  return { ...server, host: HOST, port, url, query };
}

/** PgBouncer in transaction mode, which shares two connections to `postgres` among all clients. */
export async function startPgBouncer(postgres) {
  const folder = serverFolder();
  const port = await freePort();
  const file = join(folder, 'pgbouncer.ini');
  const lines = [
    '[databases]',
    `postgres = host=${HOST} port=${postgres.port} user=postgres`,
    '[pgbouncer]',
    `listen_addr = ${HOST}`,
    `listen_port = ${port}`,
    'unix_socket_dir =',
    'auth_type = any',
    'pool_mode = transaction',
    'default_pool_size = 2',
    'server_round_robin = 1',
  ];
  writeFileSync(file, lines.join('\n') + '\n');
  const server = await startServer({
    program: 'pgbouncer',
    args: [file],
    folder,
    ready: /process up/,
    user: serverUser,
  });
  return { ...server, host: HOST, port, url: urlOf(port) };
}
