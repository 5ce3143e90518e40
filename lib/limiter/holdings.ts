import { andThen, type MaybePromise } from '../core/maybe-promise.js';
import { amountOf } from '../policy/cost.js';
import type { Rule } from '../policy/rule.js';
import type { RuleClaim } from '../policy/rule-claim.js';
import { NO_LIMITS, type Ruling } from './decision.js';
import type { Engine } from './engine.js';
import { Holding } from './holding.js';

/** How a request ended. `'unknown'` is an abort, or an end that nobody saw. */
export type Outcome = 'success' | 'failure' | 'unknown';

/** Everything that one request has been charged, and the corrections to it. */
export class Holdings {
  private readonly all: Holding[] = [];

  constructor(private readonly engine: Engine) {}

  /** How the limits stand that still apply to the request. */
  get ruling(): Ruling {
    const held = this.all;
    return { claims: held.map(({ claim }) => claim), verdicts: held.map(({ verdict }) => verdict) };
  }

  add({ claims, verdicts }: Ruling): void {
    claims.forEach((claim, index) => this.all.push(new Holding(claim, verdicts[index])));
  }

  /** Gives back all that was charged on the chosen limits, and notes how they stand afterwards. */
  giveBack(isChosen: (rule: Rule) => boolean): MaybePromise<void> {
    const refunds: RuleClaim[] = [];
    for (const holding of this.all) if (isChosen(holding.claim.rule)) holding.void(refunds);
    return andThen(this.engine.run('refund', refunds), (verdicts) => {
      refunds.forEach(({ rule }, index) => {
        const holding = this.all.find(({ claim }) => claim.rule === rule);
        const { remaining, resetMs, amount } = verdicts[index];
        if (holding && amount > 0) holding.verdict = { ...holding.verdict, remaining, resetMs };
      });
    });
  }

  /** Like {@link giveBack}, for limits that turn out not to apply. */
  lift(isChosen: (rule: Rule) => boolean): MaybePromise<void> {
    const refunded = this.giveBack(isChosen);
    this.all.splice(0, Infinity, ...this.all.filter(({ claim }) => !isChosen(claim.rule)));
    return refunded;
  }

  /** Frees the slots, and refunds the limits that do not count this outcome. */
  finish(outcome: Outcome): MaybePromise<unknown> {
    const uncounted = { success: 'failures', failure: 'successes', unknown: undefined }[outcome];
    const refunds: RuleClaim[] = [];
    for (const holding of this.all) {
      const { rule, budget } = holding.claim;
      if (budget.holdsSlots || rule.count === uncounted) holding.void(refunds);
      else holding.confirm(refunds);
    }
    return this.engine.run('refund', refunds);
  }

  /** What a cost comes to on each limit that takes one. It throws if the cost is bad. */
  amountsOf(cost: unknown, subject: string): Map<Holding, number> {
    const claims = this.all.map(({ claim }) => claim);
    const amounts = new Map<Holding, number>();
    for (const holding of this.all) {
      const { rule } = holding.claim;
      if (rule.takesCost) amounts.set(holding, amountOf(cost, rule, claims, subject));
    }
    return amounts;
  }

  /** Brings each limit to its true amount. With `mayRefund` false it only charges overruns. */
  settle(amounts: Map<Holding, number>, mayRefund: boolean): MaybePromise<unknown> {
    const refunds: RuleClaim[] = [];
    const overrun: Holding[] = [];
    const overruns: RuleClaim[] = [];
    for (const [holding, amount] of amounts) {
      if (!holding.isInForce) continue;
      if (amount > holding.total) {
        overrun.push(holding);
        overruns.push(holding.more(amount - holding.total, true));
      } else if (mayRefund) holding.takeOff(holding.total - amount, refunds);
    }
    const charged = andThen(this.engine.run('overrun', overruns), (verdicts) =>
      this.keep(overrun, { claims: overruns, verdicts }),
    );
    const refunded = this.engine.run('refund', refunds);
    return andThen(charged, () => refunded);
  }

  /** Charges more on all the limits, or on none. */
  extend(amounts: Map<Holding, number>): MaybePromise<Ruling> {
    const extended = [...amounts.keys()].filter(({ isInForce }) => isInForce);
    if (extended.length === 0) return NO_LIMITS;
    const claims = extended.map((holding) => holding.more(amounts.get(holding) ?? 0, false));
    return andThen(this.engine.run('charge', claims), (verdicts) => {
      const ruling = { claims, verdicts };
      this.engine.reporter.decided(ruling);
      return andThen(this.keep(extended, ruling), () => ruling);
    });
  }

  /** Files new charges. One that arrives after its holding was given back follows it. */
  private keep(holdings: Holding[], { verdicts }: Ruling): MaybePromise<unknown> {
    const refunds: RuleClaim[] = [];
    holdings.forEach((holding, index) => {
      holding.add(verdicts[index]);
      if (holding.isVoid) holding.void(refunds);
    });
    return this.engine.run('refund', refunds);
  }
}
