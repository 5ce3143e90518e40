import { hash } from 'node:crypto';
import { invalid } from '../../core/bounds.js';
import { type ErrorEmitter, lastErrorOf, surviveErrorEvents } from '../shared/error-events.js';
import { SCRIPT } from './script.js';

const SCRIPT_SHA = hash('sha1', SCRIPT);

type Argument = string | Buffer;
type ScriptReply = Promise<(number | string)[]>;

/** What is used of ioredis and iovalkey. */
interface IoClient extends ErrorEmitter {
  status: string;
  isCluster?: boolean;
  slots?: (string[] | undefined)[];
  eval(script: string, keyCount: number, ...rest: Argument[]): ScriptReply;
  evalsha(sha: string, keyCount: number, ...rest: Argument[]): ScriptReply;
}

/** What is used of node-redis. */
interface NodeClient extends ErrorEmitter {
  isOpen: boolean;
  isReady?: boolean;
  slots?: ({ master: { address: string } } | undefined)[];
  eval(script: string, options: { keys: string[]; arguments: Argument[] }): ScriptReply;
  evalSha(sha: string, options: { keys: string[]; arguments: Argument[] }): ScriptReply;
}

/** One face for the Redis clients. */
export interface Connection {
  readonly isCluster: boolean;
  /** Whether a command would leave now. One that waits in a client's queue runs at any time. */
  isReady(): boolean;
  lastError(): string | undefined;
  /** The address of the master that the client believes holds a slot. */
  ownerOf(slot: number): string | undefined;
  /** Runs the script by its hash, or by its source when the server does not know it. */
  runScript(bySource: boolean, keys: string[], args: Argument[]): ScriptReply;
}

export function connectionOf(client: unknown): Connection {
  const methods = client as Partial<IoClient & NodeClient> | undefined;
  let connection: Connection;
  if (typeof methods?.evalSha === 'function') connection = overNodeRedis(client as NodeClient);
  else if (typeof methods?.evalsha === 'function') connection = overIoredis(client as IoClient);
  else {
    // Only the kind of value is shown, since a URL or an options object holds a password.
    const kind = client instanceof Promise ? 'promise' : typeof client;
    throw invalid('The client of a RedisStore', 'from ioredis, node-redis or iovalkey', kind);
  }
  surviveErrorEvents(client as ErrorEmitter);
  return connection;
}

function overIoredis(client: IoClient): Connection {
  return {
    isCluster: client.isCluster === true,
    // A client made with `lazyConnect` waits for its first command.
    isReady: () => client.status === 'ready' || client.status === 'wait',
    lastError: () => lastErrorOf(client),
    ownerOf: (slot) => client.slots?.[slot]?.[0],
    runScript: (bySource, keys, args) =>
      bySource
        ? client.eval(SCRIPT, keys.length, ...keys, ...args)
        : client.evalsha(SCRIPT_SHA, keys.length, ...keys, ...args),
  };
}

function overNodeRedis(client: NodeClient): Connection {
  return {
    isCluster: 'slots' in client,
    isReady: () => client.isReady ?? client.isOpen,
    lastError: () => lastErrorOf(client),
    ownerOf: (slot) => client.slots?.[slot]?.master.address,
    runScript: (bySource, keys, args) =>
      bySource
        ? client.eval(SCRIPT, { keys, arguments: args })
        : client.evalSha(SCRIPT_SHA, { keys, arguments: args }),
  };
}
