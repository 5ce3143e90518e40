import { andThen, attempt, type MaybePromise } from '../../core/maybe-promise.js';
import { decisionOf, NO_LIMITS, type Ruling } from '../../limiter/decision.js';
import { Holdings, type Outcome } from '../../limiter/holdings.js';
import { logFault } from '../../limiter/log.js';
import { RateLimitException } from '../../limiter/rate-limit.exception.js';
import { Reservation } from '../../limiter/reservation.js';
import type { RateLimitRequest } from '../../policy/request.js';
import type { Rule } from '../../policy/rule.js';
import type { RuleClaim } from '../../policy/rule-claim.js';
import { isRefused, type Verdict } from '../../stores/store.js';
import { writeRetryHeaders } from '../../transports/headers/retry-headers.js';
import { needsOutcome, type Plan } from '../discovery/plan.js';
import type { Runtime } from '../runtime.js';
import { Lifecycle } from './lifecycle.js';

const everyRule = (): boolean => true;

/** What the guard has charged one request, and what its client is told of that. */
export class Bill {
  /** Present if the request holds something that its end has to correct. */
  lifecycle: Lifecycle | undefined;
  /** Made only if a charge may have to be corrected. */
  private holdings: Holdings | undefined;

  constructor(
    private readonly plan: Plan,
    private readonly runtime: Runtime,
    private readonly args: unknown[],
    private readonly asker: { request(): RateLimitRequest },
  ) {}

  /** The claims that have been charged and kept. */
  get claims(): readonly RuleClaim[] {
    return this.holdings?.ruling.claims ?? [];
  }

  /** Charges all of the claims, or throws and leaves nothing of the request charged. */
  charge(claims: RuleClaim[], mayBeTakenBack: boolean): MaybePromise<void> {
    if (claims.length === 0) return;
    const { engine } = this.runtime;
    const { holdings: earlier } = this;
    for (const claim of claims) {
      const { rule } = claim;
      if (!mayBeTakenBack && !this.plan.settles && !needsOutcome(rule)) continue;
      claim.take = 'refundable';
      if (rule.count !== 'all' && rule.blockMs > 0) claim.pending = claim.cost;
      this.holdings ??= new Holdings(engine);
    }
    const answer = earlier ? this.chargeAfter(earlier, claims) : engine.run('charge', claims);
    return andThen(answer, (verdicts) => {
      const ruling = { claims, verdicts };
      engine.reporter.decided(ruling, this.asker);
      this.holdings?.add(ruling);
      if (isRefused(claims, verdicts)) {
        return andThen(earlier?.giveBack(everyRule), () => this.refuse(earlier?.ruling ?? ruling));
      }
      if (claims.some(({ rule }) => needsOutcome(rule))) this.follow();
      this.writeHeaders(earlier?.ruling ?? ruling);
    });
  }

  /** Takes back limits that turn out not to apply. */
  lift(isChosen: (rule: Rule) => boolean): MaybePromise<void> {
    return andThen(this.holdings?.lift(isChosen), () => {
      const { setHeader } = this.plan.transport;
      if (setHeader) this.runtime.headers.remove(this.args[1], setHeader);
      this.writeHeaders(this.holdings?.ruling ?? NO_LIMITS);
    });
  }

  /** Every guard has let the request through. Gives its reservation, if the handler settles. */
  admit(): Reservation | undefined {
    this.lifecycle?.admit();
    if (!this.plan.settles) return undefined;
    return new Reservation(this.holdings ?? new Holdings(this.runtime.engine), false);
  }

  /** For a handler that starts after it was given up on. It throws if the slots have gone. */
  retakeSlots(): MaybePromise<void> {
    const isSlot = ({ budget }: Rule): boolean => budget.holdsSlots;
    const slots = this.claims.filter(({ rule }) => isSlot(rule));
    return andThen(this.holdings?.lift(isSlot), () => this.charge(slots, true));
  }

  /** Follows the request to its end, and then frees its slots and refunds what does not count. */
  follow(): Lifecycle {
    if (this.lifecycle) return this.lifecycle;
    const { transport, handler } = this.plan;
    const finish = (outcome: Outcome): void =>
      void attempt(
        () => this.holdings?.finish(outcome),
        (error) => logFault(`Ending a request to ${handler.label}`, error),
      );
    this.lifecycle = new Lifecycle(finish);
    this.lifecycle.begin(transport.responseOf?.(this.args));
    return this.lifecycle;
  }

  /** The 503 of a store that is down is a refusal too, and so takes back the earlier charges. */
  private chargeAfter(earlier: Holdings, claims: RuleClaim[]): MaybePromise<Verdict[]> {
    return attempt(
      () => this.runtime.engine.run('charge', claims),
      (error) => {
        void earlier.giveBack(everyRule);
        throw error;
      },
    );
  }

  private refuse(ruling: Ruling): never {
    const decision = decisionOf(ruling);
    const { setHeader } = this.plan.transport;
    this.writeHeaders(ruling);
    if (setHeader) writeRetryHeaders(decision.retryAfterMs, this.args[1], setHeader);
    throw new RateLimitException(decision);
  }

  private writeHeaders(ruling: Ruling): void {
    const { transport, hasCost, settles } = this.plan;
    const { setHeader } = transport;
    if (setHeader) this.runtime.headers.write(ruling, hasCost || settles, this.args[1], setHeader);
  }
}
