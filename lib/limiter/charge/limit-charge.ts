import { amountInUnit, type Amounts, type Priced } from '../../policy/cost.js';
import type { Rule, RuleClaim } from '../../policy/rule.js';
import type { ClaimReceipt } from '../../stores/claim.js';
import type { Store } from '../../stores/store.js';
import { amountOwed, type Facts } from './owed.js';

/** The estimate, one extension or an overrun. */
interface Part {
  readonly receipt: ClaimReceipt;
  /** How much of it has not been given back. */
  left: number;
  /** For one that was decided in an outage: how much of it the store has been told of. */
  sent: number;
  readonly earlier: Part | undefined;
}

/** What one call has been charged on one limit, and can still be given back. A quota's is a `QuotaCharge`. */
export class LimitCharge implements Priced {
  readonly rule: Rule;
  readonly limit: number;
  /** The latest word on how its key stands. */
  answer: RuleClaim;
  /** The estimate and its extensions, or the settled amount. */
  held = 0;
  /** The call does not count on this limit: it has not been charged, or all was given back. */
  isVoid = true;
  /** False for a dry run that would have refused the call. It takes no later cost. */
  readonly isCounted: boolean;

  /** The newest of a chain, since an array would be the largest part of an open reservation. */
  private latest: Part | undefined = undefined;
  /** The part that its key counts as waiting for an outcome. */
  private pending: Part | undefined = undefined;
  /** The parts that were decided in an outage, which the store has to be told of. */
  private local: Part[] | undefined = undefined;

  /** @param claim The one that admitted the call. */
  constructor(readonly claim: RuleClaim) {
    this.rule = claim.rule;
    this.limit = claim.limit;
    this.answer = claim;
    this.isCounted = !isHeldBack(claim);
  }

  get takesMore(): boolean {
    return this.rule.takesCost && this.isCounted && !this.isVoid;
  }

  /** Whether the alerts or the store want to hear when it is final. */
  get isWatched(): boolean {
    return this.rule.alertAt !== undefined || this.local !== undefined;
  }

  /** Whether its final cost may be told. A window's is not waited for. */
  get isTaken(): boolean {
    return true;
  }

  /** How much more than it holds a cost comes to. */
  lackOf(cost: Amounts): number {
    return this.takesMore ? amountInUnit(cost, this.rule.unit) - this.held : 0;
  }

  /** Takes the answer to a claim that admitted the call, or that extends it. */
  add(claim: RuleClaim): this {
    if (!isHeldBack(claim)) this.held += claim.cost;
    this.isVoid = false;
    this.keep(claim);
    if (claim.pending > 0) this.pending = this.latest;
    return this;
  }

  /** Takes those of the answers to corrections that are on its key. */
  file(answers: readonly RuleClaim[]): void {
    for (let index = 0; index < answers.length; index++)
      if (answers[index].budget === this.claim.budget) this.keep(answers[index]);
  }

  /** Gives `claims` and those that bring it to what it is owed. The newest part is given back first. */
  correct(facts: Readonly<Facts>, claims: readonly RuleClaim[]): readonly RuleClaim[] {
    const before = this.held;
    const total = this.expect(amountOwed(this, facts));
    if (total > before) claims = withOneMore(claims, this.claim.another(total - before));
    for (let excess = before - total; excess > 0 && this.latest;) {
      const part: Part = this.latest;
      const cost = Math.min(excess, part.left);
      claims = withOneMore(claims, this.refundOf(part, cost));
      if (part.left === 0) this.latest = part.earlier;
      excess -= cost;
    }
    // Once the call is over, its key learns that it no longer waits for an outcome.
    if (!facts.uncounted || !this.pending) return claims;
    return withOneMore(claims, this.refundOf(this.pending, 0));
  }

  /** Resolves once a cost that an outage holds back has been taken. Absent if there is none. */
  arrival(): Promise<unknown> | undefined {
    return undefined;
  }

  /** Tells the store of what was decided in an outage once that is final, and of later refunds. */
  sendLocal(store: Store, isFinal: boolean): void {
    for (const part of this.local ?? []) {
      const due = isFinal ? part.left : Math.min(part.left, part.sent);
      store.owe?.(this.claim, due - part.sent, part.receipt.time);
      part.sent = due;
    }
  }

  /** A reset overtakes what the store has not been told of yet. */
  forgetLocal(reset: readonly RuleClaim[]): void {
    const { budget, key } = this.claim;
    if (reset.some((each) => each.key === key && each.budget.id === budget.id)) this.local &&= [];
  }

  /** Takes what it is owed to be what it holds, and returns that. */
  protected expect(owed: number | undefined): number {
    this.isVoid = owed === undefined;
    return (this.held = this.isCounted ? (owed ?? 0) : 0);
  }

  protected keep(answer: RuleClaim): void {
    const { receipt, amount, corrects } = answer;
    if (!corrects || amount > 0) this.answer = answer;
    if (!receipt) return;
    this.latest = { receipt, left: amount, sent: 0, earlier: this.latest };
    if (receipt.local === 'unsent') (this.local ??= []).push(this.latest);
  }

  private refundOf(part: Part, cost: number): RuleClaim {
    const refund = this.claim.another(cost);
    if (part === this.pending) {
      refund.pending = this.claim.pending;
      this.pending = undefined;
    }
    const { receipt, left } = part;
    refund.corrects = left === receipt.amount ? receipt : { ...receipt, amount: left };
    part.left -= cost;
    return refund;
  }
}

/** Without its store a call costs the same, though nothing may have counted it. */
function isHeldBack({ rule, degraded, isRepeat, retryAfterMs, amount, cost }: RuleClaim): boolean {
  return rule.dryRun && (degraded || isRepeat ? retryAfterMs > 0 : amount < cost);
}

/** The first `push` onto an empty array makes room for 17, and most lists have one. */
export function withOneMore(claims: readonly RuleClaim[], claim: RuleClaim): readonly RuleClaim[] {
  if (claims.length === 0) return [claim];
  (claims as RuleClaim[]).push(claim);
  return claims;
}
