import type { Calendar } from '../../core/calendar.js';
import { type Budget, Claim, type ClaimRule, SLOT_WAIT_MS, type Spending } from '../claim.js';
import type { Operation } from '../operation.js';
import type { Hold } from './book.js';

/** The id under which a hold outlives its process. */
export interface TicketTerms {
  readonly id: string;
  /** Present where the claim takes the hold. */
  readonly holdForMs?: number;
  /** True for a settle that only releases the hold, and leaves the id free. */
  readonly cancels?: boolean;
}

const NO_HOLDS: readonly Hold[] = [];

/**
 * A claim on a quota. What it spends as `'refundable'` is a hold, and only the rest is use. The
 * cost of a `settle` may be negative. `used` includes the holds.
 */
export class QuotaClaim<Rule extends ClaimRule = ClaimRule> extends Claim<Rule> {
  declare calendar: Calendar;
  /** The holds that a `settle` releases first. */
  releases = NO_HOLDS;
  ticket: TicketTerms | undefined = undefined;

  /** The sum of the key's holds afterwards. */
  held = 0;
  /** The part of that which has no id. */
  leased = 0;
  /** The hold that it took, unless that has an id. Its `until` is 0 while no server has it. */
  hold: Hold | undefined = undefined;
  /** When it was answered, or for a repeated settle when the first one was. */
  time = 0;
  /**
   * Present if it was answered without the server, which is still to be heard. It gives the claim
   * that the server took, or undefined if that is no longer waited for.
   */
  late: Promise<QuotaClaim | undefined> | undefined = undefined;

  constructor(rule: Rule, budget: Budget, key: string, limit: number, calendar: Calendar) {
    super(rule, budget, key, limit);
    this.calendar = calendar;
  }

  /** What the key has in use for good. */
  get use(): number {
    return this.used - this.held;
  }

  /** Whether it would not fit even once the calls that are under way have ended. */
  get isExhausted(): boolean {
    return this.used - this.leased + this.cost > this.limit;
  }

  override get waitsForCalls(): boolean {
    const { retryAfterMs, leased, blockedMs } = this;
    const isShort = retryAfterMs > 0 && retryAfterMs <= SLOT_WAIT_MS;
    return isShort && leased > 0 && blockedMs === 0 && !this.isExhausted;
  }

  /** Whether it asked to hold an id that has been settled. */
  get isSettledId(): boolean {
    return this.isRepeat && this.retryAfterMs === Infinity;
  }

  override another(cost: number, spending: Spending = 'refundable'): QuotaClaim<Rule> {
    const claim = new QuotaClaim(this.rule, this.budget, this.key, this.limit, this.calendar);
    claim.cost = cost;
    claim.spending = spending;
    return claim;
  }

  /**
   * A change to the use is taken back only within the period that counted it.
   *
   * @param operation The one that it was answered in.
   */
  override reversal(operation?: Operation): QuotaClaim<Rule> {
    const { amount, hold, ticket, time, degraded } = this;
    const claim = this.another(0, 'final');
    if (hold) claim.releases = [hold];
    else if (ticket) claim.ticket = { id: ticket.id, cancels: true };
    else {
      claim.cost = operation === 'credit' ? amount : -amount;
      if (!degraded) claim.adjustment = { id: undefined, chargedAt: time };
    }
    return claim;
  }

  override takeBack(reversal: Claim): void {
    // Without the server, only a quota that is counted locally knows how it stands.
    if (reversal.period) this.updateFrom(reversal);
    this.amount = 0;
    this.hold = undefined;
  }

  override updateFrom(later: Claim): void {
    super.updateFrom(later);
    ({ held: this.held, leased: this.leased, time: this.time } = later as QuotaClaim);
  }

  override takeAnswer(copy: Claim, ageMs?: number): void {
    super.takeAnswer(copy, ageMs);
    ({ hold: this.hold, late: this.late } = copy as QuotaClaim);
  }

  override clearAnswer(): void {
    super.clearAnswer();
    this.held = this.leased = this.time = 0;
    this.hold = this.late = undefined;
  }
}

export function isQuota<Rule extends ClaimRule>(claim: Claim<Rule>): claim is QuotaClaim<Rule> {
  return claim.calendar !== undefined;
}

/** Whether a claim takes effect once, however often it is made. */
export function hasId(claim: Claim): boolean {
  return claim.adjustment?.id !== undefined || (isQuota(claim) && claim.ticket !== undefined);
}

/** When the server took the last of these claims that are on a quota, if it took any. */
export function timeOf(claims: readonly Claim[]): number | undefined {
  let last = 0;
  for (const claim of claims)
    if (isQuota(claim) && !claim.degraded) last = Math.max(last, claim.time);
  return last || undefined;
}

/** Whether an operation on a claim may change a quota's use or holds. */
export function movesQuota(operation: Operation, claim: Claim): boolean {
  return isQuota(claim) && MOVING.includes(operation);
}

const MOVING: Operation[] = ['charge', 'settle', 'record', 'credit'];
