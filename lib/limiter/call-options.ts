import { invalid, show } from '../core/bounds.js';
import { readFields } from '../core/loose-input.js';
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

export const CONSUME_FIELDS = ['cost', 'maxWait', 'signal'];
export const PEEK_FIELDS = ['cost'];
export const SELECT_FIELDS = ['only'];

const NO_OPTIONS: Record<string, unknown> = {};

export function readOptions(options: unknown, known: readonly string[]): Record<string, unknown> {
  if (options === undefined) return NO_OPTIONS;
  const fields = readFields(options, known, 'The options');
  if (fields.signal !== undefined && !(fields.signal instanceof AbortSignal)) {
    throw invalid('signal', 'an AbortSignal', fields.signal);
  }
  return fields;
}

/** Whether what stands in the caller's place is really the options, with the caller left out. */
export function isOptions(caller: unknown, known: readonly string[]): boolean {
  if (typeof caller !== 'object' || caller === null) return false;
  const fields = Object.keys(caller);
  return fields.length > 0 && fields.every((field) => known.includes(field));
}

/** The items whose limits `only` names. */
export function select<T>(
  items: readonly T[],
  nameOf: (item: T) => string,
  only: unknown,
  place: string,
): readonly T[] {
  if (only === undefined) return items;
  if (!Array.isArray(only)) throw invalid('only', "a list of limits' names", only);
  const names = items.map(nameOf);
  for (const name of only) {
    if (names.includes(name)) continue;
    throw new TypeError(
      `${place} has no limit ${show(name)}. It has ${names.map(show).join(', ')}`,
    );
  }
  return items.filter((item) => only.includes(nameOf(item)));
}
