import type { Algorithm } from '../core/algorithms/algorithm.js';
import type { FromRequest, RequestBody, RequestUser } from './request.js';

/** A number with a unit: `'250ms'`, `'1m'`, `'1 hour'`, `'30d'`. At most 366 days. */
export type Duration = string;

/** A number, or a numeric string as the environment or a query gives one. */
export type Numeric = number | string;

/** A boolean, or `'true'` or `'false'` as the environment gives one. */
export type Flag = boolean | string;

/**
 * Whose budget a request spends: its address's, its user's (`user.id`, `user.sub` or
 * `user.userId`), one for everybody, or the one that a function names. Where there is no user or
 * the function gives no key, the address is the key.
 */
export type LimitKey<Body = RequestBody, User = RequestUser> =
  'ip' | 'user' | 'global' | FromRequest<string | number | bigint | null | undefined, Body, User>;

interface CommonLimitFields<Body, User> {
  /** Defaults to `'ip'`. */
  key?: LimitKey<Body, User>;
  /** Shown in headers, errors and metrics. Defaults to one like `chat-user-tokens-60s`. */
  name?: string;
  /** Lifts this limit for the requests that it gives true for. */
  skip?: FromRequest<unknown, Body, User>;
  /** Decides and reports, but refuses nobody. */
  dryRun?: Flag;
}

/** So much in so long. */
export interface WindowLimit<Body = RequestBody, User = RequestUser> extends CommonLimitFields<
  Body,
  User
> {
  /** A whole number from 0 to 10^15 - 1. Changing it keeps what callers have used. */
  limit: Numeric | FromRequest<Numeric, Body, User>;
  /** From 1 ms to 366 days, with a unit: `'1m'`, `'1 hour'`, `'30d'`. */
  window: Duration;
  /** Defaults to `'sliding-window'`. */
  algorithm?: Algorithm;
  /**
   * What is counted. A request costs 1 of `'tokens'` (the default) unless `@TokenCost` says
   * otherwise, and always 1 of `'requests'`. Any other word is a unit of your own.
   */
  unit?: 'tokens' | 'requests' | (string & {});
  /**
   * Which requests stay charged. The others are charged first and refunded when they end. A
   * failure is a throw or a status from 400. Defaults to `'all'`.
   */
  count?: 'all' | 'failures' | 'successes';
  /** A refusal locks the key out this long, or until the request would fit if that is later. */
  blockFor?: Duration;
}

/** So many at once. */
export interface ConcurrencyLimit<Body = RequestBody, User = RequestUser> extends CommonLimitFields<
  Body,
  User
> {
  /** How many requests may be in flight. */
  concurrency: Numeric;
  /** A slot is freed after this long even if its request has not ended. Defaults to `'1h'`. */
  maxHold?: Duration;
}

/** One limit on one key. */
export type Limit<Body = RequestBody, User = RequestUser> =
  WindowLimit<Body, User> | ConcurrencyLimit<Body, User>;

/**
 * A limit, a list of up to 16 that admit a request together or not at all, or a function that
 * gives either, as for plans. An empty list admits everything.
 */
export type Policy<Body = RequestBody, User = RequestUser> =
  | Limit<Body, User>
  | readonly Limit<Body, User>[]
  | FromRequest<Limit<Body, User> | readonly Limit<Body, User>[], Body, User>;
