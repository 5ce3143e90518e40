import type { TallyKind } from '../core/algorithms/algorithm.js';
import type { Receipt } from '../core/algorithms/tally.js';
import { MAX_LIMIT } from '../core/bounds.js';
import type { Calendar, Period } from '../core/calendar.js';
import type { Operation } from './operation.js';

export { GLOBAL_KEY } from '../core/keyspace/stored-key.js';

/** What one limit counts, for all of its keys. */
export interface Budget {
  /** The same in every process, and whatever the amount of the limit. */
  readonly id: string;
  readonly algorithm: TallyKind;
  /** 0 for a quota. */
  readonly windowMs: number;
  /**
   * A concurrency limit. A slot is a charge of 1 in a sliding window as long as it may be held,
   * and freeing it is a refund.
   */
  readonly holdsSlots: boolean;
  /** Present for a quota: the id of its holds, which is the same for every length of period. */
  readonly bookId?: string;
}

export type OutagePolicy = 'local' | 'allow' | 'deny';

/** What a store knows of the limit that made a claim. */
export interface ClaimRule {
  /** Its refusal holds back only the other claims that are dry runs. */
  readonly dryRun: boolean;
  readonly onStoreError: OutagePolicy;
}

/** What a charge does when it fits: only say so, spend the cost, or spend it so that it can be taken back. */
export type Spending = 'nothing' | 'final' | 'refundable';

/** The wait that slots and holds suggest. Nobody knows when the calls that have them will end. */
export const SLOT_WAIT_MS = 1000;

/** A receipt, with what the outage layer has noted on it. A copy of it carries the same. */
export interface ClaimReceipt extends Receipt {
  /**
   * Present for a charge that was decided without the server.
   *
   * - `'unsent'`: whoever holds it tells the store with `owe`, once it is final.
   * - `'unanswered'`: the server may have it, under a receipt that this process never got.
   * - `'private'`: the server is never to hear of it.
   */
  local?: 'unsent' | 'unanswered' | 'private';
  /** The server made the charge, and this holds its slot locally while it cannot be renewed. */
  standIn?: Receipt;
}

/** What an operation other than a decision may be told beside an amount. */
export interface AdjustmentTerms {
  /** The operation takes effect once for this text and this caller's key, among all processes. */
  readonly id: string | undefined;
  /** Nothing is given back to a key whose window or period has moved past this Unix time. */
  readonly chargedAt: number | undefined;
}

/**
 * One limit's part in one store operation. The limiter fills in the question, and the store writes
 * its answer into the same object. Each run overwrites the whole answer and none of the question.
 */
export class Claim<Rule extends ClaimRule = ClaimRule> {
  /** The amount to charge or give back. */
  cost = 1;
  spending: Spending = 'final';
  /** What a token bucket refills in one window. It is what a tally keeps as its limit. */
  rate: number;
  /** Added to the key's pending amount by a charge, and taken off it by a refund. */
  pending = 0;
  /** How long a refusal, or `block`, locks the key out. */
  blockMs = 0;
  /** The charge on a window to refund or renew: its receipt, or a copy of that with what is left of it. */
  corrects: ClaimReceipt | undefined = undefined;
  /** Present for a quota. */
  calendar: Calendar | undefined = undefined;
  adjustment: AdjustmentTerms | undefined = undefined;

  /** 0 if the claim fits, whatever became of the others. */
  retryAfterMs = 0;
  /** What the key has in use afterwards. It may be above the limit. */
  used = 0;
  /** The time until nothing is in use. */
  inUseMs = 0;
  blockedMs = 0;
  /** How much was really charged or given back. */
  amount = 0;
  /** Names a `'refundable'` charge that was made on a window. */
  receipt: ClaimReceipt | undefined = undefined;
  /** The period in which a quota counts. */
  period: Period | undefined = undefined;
  /** Its id was known, so nothing was done. */
  isRepeat = false;
  /** It was answered without the store. */
  degraded = false;

  /** @param limit The most that may be in use. It may be `Infinity`. */
  constructor(
    readonly rule: Rule,
    readonly budget: Budget,
    public key: string,
    readonly limit: number,
  ) {
    this.rate = limit < MAX_LIMIT ? limit : MAX_LIMIT;
  }

  get remaining(): number {
    return this.blockedMs > 0 ? 0 : Math.max(this.limit - this.used, 0);
  }

  /** The time until the whole limit is available again. */
  get resetMs(): number {
    return Math.max(this.inUseMs, this.blockedMs);
  }

  /** Whether only calls that are under way keep it out, so that its wait is a guess. */
  get waitsForCalls(): boolean {
    return this.budget.holdsSlots && this.retryAfterMs === SLOT_WAIT_MS;
  }

  /** A new claim on the same key of the same limit. */
  another(cost: number, spending: Spending = 'refundable'): Claim<Rule> {
    const claim = new Claim(this.rule, this.budget, this.key, this.limit);
    claim.cost = cost;
    claim.spending = spending;
    claim.rate = this.rate;
    return claim;
  }

  /** Has a claim that nobody needs any more ask for 1 of another key. */
  reuseFor(key: string): void {
    this.key = key;
    this.cost = 1;
  }

  /** With its question and its answer. */
  copy(): this {
    return Object.assign(this.another(this.cost), this);
  }

  /** The claim for a `settle` that takes back all that this one was charged. */
  reversal(_operation?: Operation): Claim<Rule> {
    const { amount, pending, receipt } = this;
    return Object.assign(this.another(amount), { pending, corrects: receipt });
  }

  /** Takes the answer to its {@link reversal}. */
  takeBack(reversal: Claim): void {
    if (!reversal.degraded || reversal.amount > 0) this.updateFrom(reversal);
    this.amount = 0;
  }

  /** Takes over how the key stands from a later claim on it. */
  updateFrom({ used, inUseMs, blockedMs, period }: Claim): void {
    this.used = used;
    this.inUseMs = inUseMs;
    this.blockedMs = blockedMs;
    this.period = period;
  }

  /** Takes over the answer to a copy of it, as that stands `ageMs` later. */
  takeAnswer(copy: Claim, ageMs: number = 0): void {
    this.updateFrom(copy);
    this.retryAfterMs = Math.max(copy.retryAfterMs - ageMs, 0);
    this.inUseMs = Math.max(copy.inUseMs - ageMs, 0);
    this.blockedMs = Math.max(copy.blockedMs - ageMs, 0);
    this.amount = copy.amount;
    this.receipt = copy.receipt;
    this.isRepeat = copy.isRepeat;
    this.degraded = copy.degraded;
  }

  markRepeat(): void {
    this.isRepeat = true;
  }

  markDegraded(): void {
    this.degraded = true;
  }

  /** Sets the answer to that of a key that was never seen and is left alone. */
  clearAnswer(): void {
    this.retryAfterMs = this.used = this.inUseMs = this.blockedMs = this.amount = 0;
    this.receipt = this.period = undefined;
    this.isRepeat = this.degraded = false;
  }
}

/** Whether a `settle` of this claim gives back, and does not charge. */
export function givesBack({ corrects, cost }: Claim): boolean {
  return corrects !== undefined || cost < 0;
}

/** Whether a charge was refused by a limit that is enforced. */
export function isRefused(claims: readonly Claim[]): boolean {
  for (let index = 0; index < claims.length; index++) {
    if (claims[index].retryAfterMs > 0 && !claims[index].rule.dryRun) return true;
  }
  return false;
}
