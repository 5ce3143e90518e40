import { createRequire } from 'node:module';

const host = '127.0.0.1';

/** A library is loaded when a test first needs it, since loading them all takes seconds. */
const load = createRequire(import.meta.url);

function ioClients(library) {
  const opened = (client) => ({
    client,
    ready: new Promise((resolve) => client.once('ready', resolve)),
    close: () => client.disconnect(),
  });
  const redis = (options) => opened(new (load(library).Redis)(options));
  return {
    single: ({ port }, options) => redis({ host, port, ...options }),
    sentinel: ({ port, name }, options) =>
      redis({ sentinels: [{ host, port }], name, failoverDetector: true, ...options }),
    cluster: ({ port }, options) => opened(new (load(library).Cluster)([{ host, port }], options)),
  };
}

function nodeClients(library) {
  const connecting = (factory, options) => {
    const client = load(library)[factory](options);
    return {
      client,
      // `connect` rejects if the client is closed before it has found its server.
      ready: client.connect().catch(() => {}),
      // Version 4 has no `destroy`.
      close: () => client.isOpen && (client.destroy ? client.destroy() : client.disconnect()),
    };
  };
  return {
    single: ({ port }, options) =>
      connecting('createClient', { socket: { host, port }, ...options }),
    sentinel: ({ port, name }, options) =>
      connecting('createSentinel', { name, sentinelRootNodes: [{ host, port }], ...options }),
    cluster: ({ port }, options) =>
      connecting('createCluster', { rootNodes: [{ socket: { host, port } }], ...options }),
  };
}

/** By library and topology. A name without a version is the latest. node-redis 4 has no Sentinel. */
export const REDIS_CLIENTS = {
  ioredis: ioClients('ioredis'),
  'ioredis 5': ioClients('ioredis-5'),
  iovalkey: ioClients('iovalkey'),
  'node-redis': nodeClients('redis'),
  'node-redis 5': nodeClients('redis-5'),
  'node-redis 4': nodeClients('redis-4'),
};
