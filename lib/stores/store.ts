import type { Algorithm } from '../core/algorithms/algorithm.js';
import type { Receipt } from '../core/algorithms/tally.js';
import type { Clock } from '../core/clock.js';
import type { MaybePromise } from '../core/maybe-promise.js';

/** What one limit counts, for all of its keys. */
export interface Budget {
  /** The same in every process, and whatever the amount of the limit. */
  readonly id: string;
  readonly algorithm: Algorithm;
  readonly windowMs: number;
  /**
   * A concurrency limit. A slot is a charge of 1 in a sliding window as long as it may be held,
   * and freeing it is a refund.
   */
  readonly holdsSlots: boolean;
}

/** What a charge does when it fits: only say so, spend the cost, or spend it against a receipt. */
export type Take = 'nothing' | 'final' | 'refundable';

/** One limit's part in an operation. */
export interface Claim {
  budget: Budget;
  key: string;
  limit: number;
  /** The amount to charge or refund. */
  cost: number;
  take: Take;
  /** Added to the key's pending amount by a charge, and taken off it by a refund. */
  pending: number;
  /** How long a refusal, or `block`, locks the key out. */
  blockMs: number;
  /** Its refusal holds back only the other claims that are dry runs. */
  dryRun: boolean;
  /** The charge to refund or renew. */
  receipt: Receipt | undefined;
  /** The charge that this claim corrects was made without the store. */
  degraded: boolean;
}

/** How one claim fared, and what its key has left afterwards. */
export interface Verdict {
  /** 0 if the claim fits, whatever became of the others. */
  retryAfterMs: number;
  remaining: number;
  resetMs: number;
  /** How much was really charged or refunded. */
  amount: number;
  receipt: Receipt | undefined;
  degraded: boolean;
}

/**
 * - `charge` charges all of its claims or none. `peek` only tells how that would go.
 * - `overrun` charges whether or not the cost fits.
 * - `refund` gives back part of a charge, and does nothing once that charge is gone.
 * - `renew` moves a charge to the present.
 * - `reset` forgets a key. `block` locks it out, and never shortens a block.
 */
export type Operation = 'charge' | 'peek' | 'overrun' | 'refund' | 'renew' | 'reset' | 'block';

/** The private interface between the limiter and every store. */
export interface Store {
  /** Gives one verdict for each claim, in order. */
  run(operation: Operation, claims: readonly Claim[]): MaybePromise<Verdict[]>;
  /** Stops background work. It never closes a client. */
  close(): void;
}

/** A store that never gives a promise. */
export interface ImmediateStore extends Store {
  run(operation: Operation, claims: readonly Claim[]): Verdict[];
  /** Like `run`, for one claim. */
  runOne(operation: Operation, claim: Claim): Verdict;
}

export function isImmediate(store: Store): store is ImmediateStore {
  return 'runOne' in store;
}

export type OutagePolicy = 'local' | 'allow' | 'deny';

export interface StoreObserver {
  wentDown(node: string, error: Error): void;
  cameUp(node: string): void;
  /** Absent when nobody measures, which spares reading the clock. */
  answered?: (seconds: number) => void;
}

export interface StoreSettings {
  /** Absent for the store's own clock. */
  clock: Clock | undefined;
  onStoreError: OutagePolicy;
  timeoutMs: number;
  observer: StoreObserver;
}

/** What the `store` option takes. Only the stores of this package can be one. */
export abstract class RateLimitStore {
  /** Which kind of store this is. */
  abstract readonly kind: 'memory' | 'redis' | 'postgresql';

  /** @internal */
  abstract open(settings: StoreSettings): Store;
}

/** The wait that a full concurrency limit suggests. Nobody knows when a slot will be freed. */
export const SLOT_WAIT_MS = 1000;

/** A claim that asks for nothing, on the same key as `claim`, with `changes` applied. */
export function claimOn(
  { budget, key, limit }: Pick<Claim, 'budget' | 'key' | 'limit'>,
  changes?: Partial<Claim>,
): Claim {
  return {
    budget,
    key,
    limit,
    cost: 0,
    take: 'nothing',
    pending: 0,
    blockMs: 0,
    dryRun: false,
    receipt: undefined,
    degraded: false,
    ...changes,
  };
}

/** Whether a charge was refused by a limit that is enforced. */
export function isRefused(claims: readonly Claim[], verdicts: readonly Verdict[]): boolean {
  for (let index = 0; index < claims.length; index++) {
    if (verdicts[index].retryAfterMs > 0 && !claims[index].dryRun) return true;
  }
  return false;
}

/** The claim that takes back all that `claim` was charged. */
export function reversalOf(claim: Claim, { amount, receipt, degraded }: Verdict): Claim {
  return claimOn(claim, { cost: amount, pending: claim.pending, receipt, degraded });
}
