import type { RateLimitRequest } from '../../policy/request.js';
import type { TicketTerms } from '../../stores/holds/quota-claim.js';
import type { Decision } from '../decision.js';

/** Where a call came from, as events tell it. */
export interface CallOrigin {
  readonly policies: readonly string[];
  /** Present if the caller was a bare key. */
  readonly key: string | undefined;
  readonly request: RateLimitRequest | undefined;
  readonly meta?: unknown;
  /** Present if it was reserved under an id. */
  readonly ticket?: TicketTerms | undefined;
}

/** A limit refused a request, or would have but for a dry run. */
export interface RefusedEvent {
  /** Tells the events apart. */
  type: 'refused';
  /** The policy of the first limit that refused: its name, `'always'`, or `'Class.method'`. */
  policy: string;
  /** True if only dry runs refused, so that the request was admitted. */
  dryRun: boolean;
  /** The decision on the limits that were checked together with that one. */
  decision: Decision;
  /** Absent when the service was called with a bare key. It may hold secrets. */
  request: RateLimitRequest | undefined;
  /** The key that the limit counted. It is as secret as whatever it was made from. */
  key: string;
}

/** A store failed or fell silent. `onStoreError` applies until it is up again. */
export interface StoreDownEvent {
  /** Tells the events apart. */
  type: 'store-down';
  /** `'Redis'`, `'PostgreSQL'`, or one node of a Cluster, as `'Redis at 10.0.0.5:6379'`. */
  store: string;
  /** The client's error, or one that says how long the store was silent. */
  error: Error;
}

/** A store that was down answers again. */
export interface StoreUpEvent {
  /** Tells the events apart. */
  type: 'store-up';
  /** The same name as in its `'store-down'` event. */
  store: string;
}

/** A correction has not reached the store and never will, or nobody can tell whether it has. */
export interface CorrectionLostEvent {
  /** Tells the events apart. */
  type: 'correction-lost';
  /** The policy of the limit that it was meant for. */
  policy: string;
  /** The key that the limit counted. It is as secret as whatever it was made from. */
  key: string;
  /** The amount to charge, which is negative for a refund. */
  cost: number;
  /** `'dropped'` if the store lacks it, and `'unknown'` if the store may have it. */
  fate: 'dropped' | 'unknown';
}

/** A charge has left a key at one of its quota's `alertAt` shares, or above. */
export interface AlertEvent {
  /** Tells the events apart. */
  type: 'alert';
  /** The quota's policy. */
  policy: string;
  /** The quota's name. */
  name: string;
  /** The key that it counts. It is as secret as whatever it was made from. */
  key: string;
  /** The share that was reached, such as 0.8. */
  share: number;
  /** What the key has used, without its holds. */
  used: number;
  /** The quota's amount for this key. */
  limit: number;
  /** The request whose charge reached it. Absent when the service was called with a bare key. */
  request: RateLimitRequest | undefined;
}

/** What `LimiterService.charges$` emits: the final cost of one call. */
export interface ChargeEvent {
  /**
   * Unique text of at most 100 characters, fit for a primary key. For a call that has an `id` it is
   * the same in every process, so count each only once. A later correction has one of its own.
   */
  id: string;
  /** When its quotas took it, or else when it became final. */
  time: Date;
  /** `'record'` is for `recordUsage`. A later correction of a call is a `'call'` too. */
  kind: 'call' | 'record' | 'refund';
  /** By unit. It is negative for a `refund`. */
  cost: Record<string, number>;
  /** True if the call kept its estimate, or was settled at a count that no provider reported. */
  estimated: boolean;
  /** The policies that applied: their names, `'always'`, or `'Class.method'`. */
  policies: string[];
  /** The caller, if that was a bare key. */
  key: string | undefined;
  /** The caller, if that was a request. It may hold secrets. */
  request: RateLimitRequest | undefined;
  /** The `meta` option of the call. */
  // oxlint-disable-next-line typescript/no-explicit-any -- it is the app's own, as `user` is
  meta: any;
}

/** What `LimiterService.events$` emits. */
export type RateLimitEvent =
  RefusedEvent | StoreDownEvent | StoreUpEvent | CorrectionLostEvent | AlertEvent;
