import { invalid } from '../../core/bounds.js';
import { SetupError } from '../shared/driver.js';
import { lastErrorOf, surviveErrorEvents } from '../shared/error-events.js';

type Argument = string | Buffer;
type ScriptReply = Promise<(number | string)[]>;

/** `EVAL` takes a script's source, and `EVALSHA` its hash. */
type ScriptCommand = 'eval' | 'evalsha';

interface Emitter {
  on(event: string, listener: (value: never) => void): unknown;
}

/** What is used of ioredis and iovalkey. */
interface IoClient extends Emitter {
  status: string;
  options: { enableAutoPipelining?: boolean; sentinels?: unknown; failoverDetector?: boolean };
  isCluster?: boolean;
  slots?: (string[] | undefined)[];
  nodes?(): Emitter[];
  connect(): Promise<void>;
  disconnect(): void;
  duplicate(): IoClient;
  eval(source: string, keyCount: number, ...rest: Argument[]): ScriptReply;
  evalsha(sha: string, keyCount: number, ...rest: Argument[]): ScriptReply;
}

/** What is used of node-redis. */
interface NodeClient extends Emitter {
  isOpen: boolean;
  isReady?: boolean;
  options?: { legacyMode?: boolean };
  /** The methods that return promises, on a client of version 4 in `legacyMode`. */
  v4: NodeClient;
  masters?: unknown[];
  /** The form that a Cluster has. */
  sendCommand(firstKey: string, isReadonly: boolean, command: Argument[]): ScriptReply;
  slots?: ({ master: { address: string } } | undefined)[];
  eval(source: string, options: { keys: string[]; arguments: Argument[] }): ScriptReply;
  evalSha(sha: string, options: { keys: string[]; arguments: Argument[] }): ScriptReply;
}

/** One face for the Redis clients. */
export interface Connection {
  readonly isCluster: boolean;
  /** Whether it stays with a master that Sentinel has replaced, until that drops its connection. */
  readonly missesFailovers?: boolean;
  /** Whether a command would leave now. One that waits in a client's queue runs at any time. */
  isReady(): boolean;
  /** Connects a client that waits for its first command to do so. */
  wake?(): void;
  /** While it waits so, returns a copy to use and close. The app may mean to connect it itself. */
  standIn?(): (Connection & { close(): void }) | undefined;
  lastError(): string | undefined;
  /** Rises whenever the client may have sent a command a second time by itself. */
  resendCount(): number;
  /** The address of the master that the client believes holds a slot. */
  ownerOf(slot: number): string | undefined;
  run(command: ScriptCommand, script: string, keys: string[], args: Argument[]): ScriptReply;
}

/** Stores that share a client share its listeners. */
const connections = new WeakMap<object, Connection>();

export function connectionOf(client: unknown): Connection {
  const methods = client as Partial<IoClient & NodeClient> | undefined;
  if (typeof methods?.evalSha !== 'function' && typeof methods?.evalsha !== 'function') {
    // Only the kind of value is shown, since a URL or an options object holds a password.
    const kind = client instanceof Promise ? 'promise' : typeof client;
    throw invalid('The client of a RedisStore', 'from ioredis, node-redis or iovalkey', kind);
  }
  let connection = connections.get(methods);
  if (!connection) connections.set(methods, (connection = adapt(methods)));
  return connection;
}

function adapt(client: Partial<IoClient & NodeClient>): Connection {
  if (typeof client.on !== 'function') {
    return unusable(
      'RedisStore cannot use this client. In place of @upstash/redis, pass an ioredis client on ' +
        "the database's rediss:// URL. In place of node-redis's legacy() or acquire(), pass the " +
        'client that it came from.',
    );
  }
  if (client.evalSha) return overNodeRedis(client as NodeClient);
  if (client.sendCommand) return overIoredis(client as IoClient);
  return unusable(
    "RedisStore cannot use a mock such as ioredis-mock, which lacks parts of Redis's Lua. " +
      'In tests, leave `store` out: the memory store decides alike.',
  );
}

/** It fails at the start-up check and no sooner, so an app whose limits are off still starts. */
function unusable(reason: string): Connection {
  return {
    isCluster: false,
    isReady: () => true,
    lastError: () => undefined,
    resendCount: () => 0,
    ownerOf: () => undefined,
    run: () => Promise.reject(new SetupError(reason)),
  };
}

function overIoredis(client: IoClient): Connection {
  surviveErrorEvents(client);
  // Whatever was unanswered when a connection closed is sent again on the next one.
  let closings = 0;
  const watch = (node: Emitter): unknown => node.on('close', () => closings++);
  [client, ...(client.nodes?.() ?? [])].forEach(watch);
  client.on('+node', watch);
  // A Cluster's own error says only that it could not read its slots, and may not come at all.
  let nodeError: Error | undefined;
  client.on('node error', (error: Error) => (nodeError = error));
  const isLazy = (): boolean => client.status === 'wait';
  return {
    isCluster: client.isCluster === true,
    missesFailovers: Boolean(client.options.sentinels) && !client.options.failoverDetector,
    isReady: () => client.status === 'ready',
    wake() {
      // A failure is an 'error' event too, and the client goes on trying.
      if (isLazy()) client.connect().catch(() => {});
    },
    standIn() {
      const copy = isLazy() ? client.duplicate() : undefined;
      return copy && { ...overIoredis(copy), close: () => copy.disconnect() };
    },
    lastError: () => nodeError?.message ?? lastErrorOf(client),
    resendCount: () => closings,
    ownerOf: (slot) => client.slots?.[slot]?.[0],
    run(command, script, keys, args) {
      // A script is a batch already, and the auto-pipelining of ioredis 5 and iovalkey would route
      // it by its hash in place of its keys. The option is read during this call only.
      const { options } = client;
      const { enableAutoPipelining } = options;
      options.enableAutoPipelining = false;
      try {
        return client[command](script, keys.length, ...keys, ...args);
      } finally {
        options.enableAutoPipelining = enableAutoPipelining;
      }
    },
  };
}

function overNodeRedis(client: NodeClient): Connection {
  surviveErrorEvents(client);
  const commands = client.options?.legacyMode ? client.v4 : client;
  // Only the Sentinel client sends a command again, and no event tells of it in every version.
  const isSentinel = 'getSentinelNode' in client;
  let resends = 0;
  // The Cluster of version 4 sends a script to any node, unless it is told the key.
  const isOldCluster = 'shards' in client;
  return {
    isCluster: 'slots' in client,
    // A Cluster is open from the start of `connect()`, and can route once it has found its masters.
    isReady: () => client.isReady ?? (client.isOpen && client.masters?.length !== 0),
    lastError: () => lastErrorOf(client),
    resendCount: () => (isSentinel ? ++resends : 0),
    ownerOf: (slot) => client.slots?.[slot]?.master.address,
    run: (command, script, keys, args) =>
      isOldCluster
        ? client.sendCommand(keys[0], false, [command, script, `${keys.length}`, ...keys, ...args])
        : commands[command === 'eval' ? 'eval' : 'evalSha'](script, { keys, arguments: args }),
  };
}
