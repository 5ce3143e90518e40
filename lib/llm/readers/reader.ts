import type { CallLog } from '../call-log.js';
import type { LlmUsage } from '../usage.js';

/** An object from a client or an SDK. Any field may be missing, or of any type. */
// oxlint-disable-next-line typescript/no-explicit-any -- each field is checked where it is read
export type Shape = Record<string, any>;

/** What a request says of itself, not yet checked. */
export interface Declared {
  model: unknown;
  /** The fields that bound one answer, by name. Absent where nothing is generated. */
  maxima?: Record<string, unknown>;
  /** The fields that ask for several answers, by name. */
  answers?: Record<string, unknown>;
}

/** Knows one API's shapes. A method returns undefined or false for a shape that is not its own. */
export interface Reader {
  request(request: Shape): Declared | undefined;
  reply(reply: Shape): LlmUsage | undefined;
  /** Writes an item of a stream into the log. */
  item(item: Shape, log: CallLog): boolean;
  /** How many calls the SDK made before this reply, and left out of its usage. */
  hiddenSteps?(reply: Shape): number;
  /** Whether the SDK starts a loop's next step even if nobody reads on. */
  runsAhead?: boolean;
  /** What to do about a stream that completes without its usage. */
  advice?: string;
}

/** More than any call uses, and small enough that sums and prices stay exact. */
export const MAX_TOKENS = 1e9;

const NONE: readonly Shape[] = [];

export const isCount = (value: unknown): value is number =>
  typeof value === 'number' && value >= 0 && value <= MAX_TOKENS;

export const countIn = (value: unknown): number => (isCount(value) ? value : 0);

export const textIn = (value: unknown): string => (typeof value === 'string' ? value : '');

export const nameIn = (value: unknown): string | undefined => textIn(value) || undefined;

export const listIn = (value: unknown): readonly (Shape | undefined)[] =>
  Array.isArray(value) ? value : NONE;

export const isPrompt = (value: unknown): boolean =>
  typeof value === 'string' || Array.isArray(value);

/** Returns undefined unless both totals are counts. Servers that do not count send two zeros. */
export function usageFrom(
  model: unknown,
  input: unknown,
  output: unknown,
  cacheRead?: unknown,
  cacheWrite?: unknown,
  reasoning?: unknown,
): LlmUsage | undefined {
  if (!isCount(input) || !isCount(output) || input + output === 0) return undefined;
  // A price subtracts the parts from their totals, and must not go below zero.
  const read = Math.min(countIn(cacheRead), input);
  return {
    model: nameIn(model),
    input,
    output,
    cacheRead: read,
    cacheWrite: Math.min(countIn(cacheWrite), input - read),
    reasoning: Math.min(countIn(reasoning), output),
  };
}
