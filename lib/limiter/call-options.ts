import { invalid, show } from '../core/bounds.js';
import { readDuration, readFields } from '../core/loose-input.js';
import { remembering } from '../core/remembering.js';
import type { Cost } from '../policy/cost.js';
import type { Duration } from '../policy/limit.js';

/**
 * Whose budget a call is about: a key (`'alice'`, `42`), or a request (`@Req()`, a socket, or
 * `{ user }`). It is left out for a policy that is all `'global'`.
 */
export type Caller = string | number | bigint | object;

/** Options of `peek`. */
export interface PeekOptions {
  /** Defaults to 1 of each unit. */
  cost?: Cost;
}

/** Options of `consume`, `tryConsume` and `reserve`. */
export interface ConsumeOptions {
  /** Defaults to 1. */
  cost?: Cost;
  /**
   * Waits this long for the cost to fit, first come first served within the process. The call is
   * refused at once if the wait is known to be longer.
   */
  maxWait?: Duration;
  /** Ends the wait. The call then rejects with the signal's reason, and charges nothing. */
  signal?: AbortSignal;
}

/** Options of `reset` and `block`. */
export interface SelectOptions {
  /** The names of the limits to act on. Defaults to all of the policy's. */
  only?: readonly string[];
}

export type Verb = 'consume' | 'reserve' | 'peek';

/** The options of a call, checked as far as they can be without its limits. */
export interface Call {
  readonly cost: unknown;
  readonly maxWaitMs: number;
  readonly signal: AbortSignal | undefined;
}

export const NO_OPTIONS: Call = { cost: undefined, maxWaitMs: 0, signal: undefined };

const CONSUME_FIELDS = ['cost', 'maxWait', 'signal'];
const PEEK_FIELDS = ['cost'];
const SELECT_FIELDS = ['only'];
const ALL_FIELDS = [...CONSUME_FIELDS, ...SELECT_FIELDS];

const readWaitText = remembering((text) => readDuration(text, 'maxWait', 0));
const readMaxWait = (value: unknown): number =>
  typeof value === 'string' ? readWaitText(value) : readDuration(value, 'maxWait', 0);

/** Throws the reason of a signal that is aborted already. */
export function readCall(verb: Verb, options: unknown): Call {
  const known = verb === 'peek' ? PEEK_FIELDS : CONSUME_FIELDS;
  const { cost, maxWait, signal } = readFields(options, known, 'The options');
  if (signal !== undefined && !(signal instanceof AbortSignal)) {
    throw invalid('signal', 'an AbortSignal', signal);
  }
  signal?.throwIfAborted();
  return {
    cost,
    maxWaitMs: maxWait === undefined ? 0 : readMaxWait(maxWait),
    signal,
  };
}

export function readOnly(options: unknown = {}): unknown[] | undefined {
  const { only } = readFields(options, SELECT_FIELDS, 'The options');
  if (only === undefined || Array.isArray(only)) return only;
  throw invalid('only', "a list of limits' names", only);
}

/** Whether what stands in the caller's place is really the options, with the caller left out. */
export function isOptions(caller: object): boolean {
  let hasField = false;
  for (const field in caller) {
    if (!ALL_FIELDS.includes(field)) return false;
    hasField = true;
  }
  return hasField;
}

/** The items whose limits `only` names. */
export function select<T>(
  items: readonly T[],
  nameOf: (item: T) => string,
  only: unknown[] | undefined,
  place: string,
): readonly T[] {
  if (only === undefined) return items;
  const names = items.map(nameOf);
  for (const name of only) {
    if (names.includes(name as string)) continue;
    throw new TypeError(
      `${place} has no limit ${show(name)}. It has ${names.map(show).join(', ')}`,
    );
  }
  return items.filter((item) => only.includes(nameOf(item)));
}
