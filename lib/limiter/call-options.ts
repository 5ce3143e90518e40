import { invalid } from '../core/bounds.js';
import { storedKey } from '../core/keyspace/stored-key.js';
import { readDuration, readFields, unquote } from '../core/loose-input.js';
import { memoize } from '../core/memoize.js';
import { isObjectKey, keyText } from '../policy/caller-key.js';
import type { Cost } from '../policy/cost.js';
import type { Duration, Key, Numeric } from '../policy/limit.js';
import type { Wait } from './waiting/line.js';

/**
 * Whose budget a call is about: a key (`'alice'`, `42`, an ObjectId), or a request (`@Req()`, a
 * socket, or `{ user }`). It is left out for a policy that is all `'global'`.
 */
export type Caller = Key | object;

/** Options of `peek`. */
export interface PeekOptions {
  /** Defaults to 1 of each unit. */
  cost?: Cost;
}

/** What every method that charges or refunds takes. */
export interface MetaOption {
  /** Anything of yours, such as a job's name. `charges$` gives it back as it is. */
  meta?: unknown;
}

/** Options of `consume` and `tryConsume`. */
export interface ConsumeOptions extends MetaOption {
  /** Defaults to 1. */
  cost?: Cost;
  /** Waits this long for the cost to fit. The call is refused at once if its own wait is longer. */
  maxWait?: Duration;
  /** Ends the wait. The call then rejects with the signal's reason, and charges nothing. */
  signal?: AbortSignal;
  /** Of the calls that wait in this process, a higher one goes first. Defaults to 0. */
  priority?: Numeric;
  /** Within a priority, the tenant that has been served least goes first. */
  tenant?: Key | null;
}

/** Options of `reserve`. */
export interface ReserveOptions extends ConsumeOptions {
  /** Names the work, so that any process can settle it. It needs `holdFor`, and a quota. */
  id?: Key;
  /** How long the hold waits for its settle, at most `'7d'`. It then lapses, and costs nothing. */
  holdFor?: Duration;
}

/** Options of `LimiterService.settle`. */
export interface SettleOptions extends MetaOption {
  /** What the work cost. 0 in every unit cancels it. */
  cost: Cost;
  /** The one that it was reserved under. */
  id: Key;
}

/** Options of `reset` and `block`. */
export interface SelectOptions {
  /** The names of the limits to act on. Each method says which it leaves alone without this. */
  only?: readonly string[];
}

/** Options of `recordUsage`. */
export interface RecordUsageOptions extends SelectOptions, MetaOption {
  /** A record may lack units, and those limits are left alone. */
  cost: Cost;
  /** Makes the call take effect once among all processes, however often it is retried in 7 days. */
  id?: Key;
}

/** Options of `refund`. */
export interface RefundOptions extends RecordUsageOptions {
  /** When the cost was charged. A limit whose window or period has moved past that is left alone. */
  chargedAt?: Date;
}

/** The arguments of a correction. The caller is left out for a policy that is all `'global'`. */
export type Correction<Options> =
  [caller: Caller | undefined, options: Options] | [options: Options];

const FIELDS = {
  consume: ['cost', 'maxWait', 'signal', 'priority', 'tenant', 'meta'],
  reserve: ['cost', 'maxWait', 'signal', 'priority', 'tenant', 'meta', 'id', 'holdFor'],
  settle: ['cost', 'id', 'meta'],
  peek: ['cost'],
  select: ['only'],
  record: ['cost', 'id', 'only', 'meta'],
  credit: ['cost', 'id', 'only', 'chargedAt', 'meta'],
};

/** `{ id }` and `{ tenant }` could be callers too, so one of these has to be among the fields. */
const TELLING_FIELDS = ['cost', 'maxWait', 'signal', 'only', 'holdFor', 'meta'];
const ALL_FIELDS = Object.values(FIELDS).flat();

export function readOptions(options: unknown, kind: keyof typeof FIELDS): Record<string, unknown> {
  return readFields(options, FIELDS[kind], 'The options');
}

/** Whether a caller stands for a request, and is no key. */
export function isRequest(caller: unknown): caller is object {
  return typeof caller === 'object' && caller !== null && !isObjectKey(caller);
}

/** Whether what stands in the caller's place is really the options, with the caller left out. */
export function isOptions(caller: unknown): boolean {
  if (!isRequest(caller)) return false;
  let isTelling = false;
  for (const field in caller) {
    if (!ALL_FIELDS.includes(field)) return false;
    isTelling ||= TELLING_FIELDS.includes(field);
  }
  return isTelling;
}

const readWaitText = memoize((text) => readDuration(text, 'maxWait', 0));

/** Returns undefined for a call that does not wait. Throws the reason of an aborted signal. */
export function readWait({
  maxWait,
  signal,
  priority,
  tenant,
}: Record<string, unknown>): Wait | undefined {
  if (signal !== undefined && !(signal instanceof AbortSignal)) {
    throw invalid('signal', 'an AbortSignal', signal);
  }
  signal?.throwIfAborted();
  if (maxWait === undefined && priority === undefined && tenant === undefined) return undefined;
  const given = maxWait === undefined ? '0ms' : maxWait;
  const maxWaitMs =
    typeof given === 'string' ? readWaitText(given) : readDuration(given, 'maxWait', 0);
  const rank = unquote(priority ?? 0);
  if (typeof rank !== 'number' || !Number.isFinite(rank))
    throw invalid('priority', 'a finite number', priority);
  const name = keyText(tenant);
  // Only the kind of value is shown, since a key may be a secret.
  if (name === null) throw invalid('tenant', 'a string or a number', typeof tenant);
  return maxWaitMs > 0
    ? { maxWaitMs, signal, priority: rank + 0, tenant: storedKey(name ?? '') }
    : undefined;
}
