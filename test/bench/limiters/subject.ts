import type { Algorithm } from 'nestjs-token-limiter';
import type { ServerName } from '../harness/servers.js';

export type StoreName = 'memory' | ServerName;

/** A limiter to call in code. Each file in this folder reads the fields that concern it. */
export interface LimiterSetup {
  limiter:
    | 'core'
    | 'service'
    | 'customers'
    | 'express-rate-limit'
    | 'limiter'
    | 'flexible'
    | 'floor'
    | 'version';
  /** The release to run in the place of this code. */
  commit?: string;
  isQuota?: boolean;
  algorithm?: Algorithm;
  store?: StoreName;
  /** A Redis client's name, or the size of a database's pool. */
  client?: 'ioredis' | 'ioredis-pipelined' | 'node-redis' | number;
  work?:
    | 'four-limits'
    | 'four-policies'
    | 'llm-call'
    | 'quota'
    | 'corrections'
    | 'corrections-with-ids'
    | 'fair-queue'
    | 'user-and-global'
    | 'record-cost'
    | 'function-policy'
    | 'reserve-settle'
    | 'max-wait'
    | 'queue'
    | 'consume'
    | 'factory'
    | 'subscriber'
    | 'meter';
  /** Names the table of processes that share one. */
  space?: string;
  /** Whether the peer repeats a refusal from memory, by `inMemoryBlockOnConsumed`. */
  blocksInMemory?: boolean;
  /** Whether refusals that are rejections are taken by `catch` on the promise, not by `await`. */
  catches?: boolean;
}

/** What an LLM call reserves on each limit but that on requests, and what it then uses. */
export const LLM_CALL = { estimate: 1000, actual: 400 };

export interface Budget {
  limit: number;
  windowMs: number;
}

/** The promise is the limiter's own where it can be, so that nobody pays for a wrapper. */
export type Subject =
  | { allow(this: void, key: string): boolean }
  | {
      call(this: void, key: string): Promise<unknown>;
      /** Reads what `call` resolved or rejected with. It throws if that is no proper answer. */
      isAdmitted(this: void, outcome: any): boolean;
      /** Throws unless the store holds what this many calls should have left. */
      audit?(this: void, calls: number): Promise<void>;
    };

export async function openSubject(setup: LimiterSetup, budget: Budget): Promise<Subject> {
  const { open } = await import(`./${setup.limiter}.js`);
  return open(setup, budget);
}

/** Calls once for each key, untimed, and throws unless all are admitted. */
export async function admitEach(
  subject: Subject,
  count: number,
  keyOf: (index: number) => string,
  callers = 1,
) {
  let next = 0;
  const admitRest = async (): Promise<void> => {
    while (next < count) {
      const key = keyOf(next++);
      const isAdmitted =
        'allow' in subject ? subject.allow(key) : subject.isAdmitted(await subject.call(key));
      if (!isAdmitted) throw new Error(`The first call for ${key} was refused`);
    }
  };
  await Promise.all(Array.from({ length: callers }, admitRest));
}
