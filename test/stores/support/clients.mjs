import * as ioredis from 'ioredis';
import * as iovalkey from 'iovalkey';
import { PostgresStore, RedisStore } from 'nestjs-token-limiter';
import pg from 'pg';
import { createClient, createCluster, createSentinel } from 'redis';

const host = '127.0.0.1';

const ioClients = ({ Redis, Cluster }) => {
  const opened = (client) => ({
    client,
    ready: new Promise((resolve) => client.once('ready', resolve)),
    close: () => client.disconnect(),
  });
  return {
    single: ({ port }, options) => opened(new Redis({ host, port, ...options })),
    sentinel: ({ port, name }, options) =>
      opened(new Redis({ sentinels: [{ host, port }], name, ...options })),
    cluster: ({ port }, options) => opened(new Cluster([{ host, port }], options)),
  };
};

/** `connect` rejects if the client is closed before it has found its server. */
const connecting = (client) => ({
  client,
  ready: client.connect().catch(() => {}),
  close: () => client.destroy(),
});

const CLIENTS = {
  ioredis: ioClients(ioredis),
  iovalkey: ioClients(iovalkey),
  'node-redis': {
    single: ({ port }, options) => connecting(createClient({ socket: { host, port }, ...options })),
    sentinel: ({ port, name }, options) =>
      connecting(createSentinel({ name, sentinelRootNodes: [{ host, port }], ...options })),
    cluster: ({ port }, options) =>
      connecting(createCluster({ rootNodes: [{ socket: { host, port } }], ...options })),
  },
  pg: {
    single({ port }, options) {
      const pool = new pg.Pool({ host, port, user: 'postgres', database: 'postgres', ...options });
      return { client: pool, ready: Promise.resolve(), close: () => pool.end() };
    },
  },
};

/**
 * A store on a client that has its default settings, but for `clientOptions`. The target is plain
 * data, so that it can be handed to another process. `space` is the prefix or the table.
 */
export function openStore({ library, topology = 'single', space, clientOptions, ...address }) {
  const opened = CLIENTS[library][topology](address, clientOptions);
  const store =
    library === 'pg'
      ? new PostgresStore(opened.client, { table: space })
      : new RedisStore(opened.client, { prefix: space });
  return { ...opened, store };
}
