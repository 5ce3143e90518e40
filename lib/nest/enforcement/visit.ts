import type { ExecutionContext } from '@nestjs/common';
import { andThen, attempt, type MaybePromise } from '../../core/maybe-promise.js';
import type { Reservation } from '../../limiter/reservation.js';
import { EarlyRequest, LATER } from '../../policy/early-request.js';
import type { FromRequest, RateLimitRequest } from '../../policy/request.js';
import { Resolution, type Resolvable } from '../../policy/resolution.js';
import type { Rule } from '../../policy/rule.js';
import { type RuleClaim, ruleOf } from '../../policy/rule-claim.js';
import { checkRules, type Plan } from '../discovery/plan.js';
import type { Runtime } from '../runtime.js';
import { Bill, type Refusal } from './bill.js';
import { raise } from './fault.js';

/** One request on its way past its limits: which of them apply before the app's guards, and after. */
export class Visit {
  readonly bill: Bill;
  /** Present after the guards, if the handler's charges may be settled. */
  reservation: Reservation | undefined;

  private readonly args: unknown[];
  private lateRequest: RateLimitRequest | undefined;
  private late: Resolvable[] | undefined;
  private undecided: Rule[] | undefined;
  private isSkipUndecided = false;

  constructor(
    readonly plan: Plan,
    private readonly runtime: Runtime,
    private readonly context: ExecutionContext,
  ) {
    this.args = context.getArgs();
    this.bill = new Bill(plan, runtime, this.args, this);
  }

  /** Counts the attempt. */
  beforeGuards(): MaybePromise<Refusal> {
    const { enabled, skip, reader } = this.runtime;
    if (!enabled) return;
    const request = reader.early(this.plan.transport.originOf(this.args));
    return skip ? this.chargeEarlyUnless(skip, request) : this.chargeEarly(request);
  }

  /** Spends the budgets. */
  afterGuards(): MaybePromise<Refusal> {
    const { plan, args, context } = this;
    if (!this.hasLateWork() && !plan.cost?.actual) return this.admit();
    const { transport } = plan;
    const asked = this.runtime.reader.late(
      transport.originOf(args),
      transport.rawOf(args),
      context,
    );
    return andThen(asked, (request) => {
      this.lateRequest = request;
      const charged = andThen(this.liftSkipped(request), () => this.chargeLate(request));
      return andThen(charged, (refusal) => refusal ?? this.admit());
    });
  }

  /** The request as far as it is known. */
  request(): RateLimitRequest {
    if (this.lateRequest) return this.lateRequest;
    const { transport } = this.plan;
    const origin = transport.originOf(this.args);
    return this.runtime.reader.view(origin, origin.user, transport.rawOf(this.args), this.context);
  }

  private hasLateWork(): boolean {
    return this.late !== undefined || this.undecided !== undefined || this.isSkipUndecided;
  }

  private admit(): void {
    this.reservation = this.bill.admit();
  }

  private chargeEarlyUnless(
    skip: FromRequest<unknown>,
    request: EarlyRequest,
  ): MaybePromise<Refusal> {
    return andThen(this.askSkip(skip, request), (isSkipped) => {
      this.isSkipUndecided = isSkipped === LATER;
      return this.isSkipUndecided || !isSkipped ? this.chargeEarly(request) : undefined;
    });
  }

  private chargeEarly(request: EarlyRequest): MaybePromise<Refusal> {
    const resolution = new Resolution(request, this.plan);
    const asking = resolution.add(this.plan.items);
    return asking
      ? asking.then(this.chargeResolved.bind(this, resolution))
      : this.chargeResolved(resolution);
  }

  private chargeResolved({ claims, fault, late, undecided }: Resolution): MaybePromise<Refusal> {
    this.late = late;
    this.undecided = undecided;
    this.checkChosen(claims);
    const charged = this.bill.charge(claims, this.hasLateWork());
    // A request with a bad key still counts on its other limits, so it cannot be sent freely.
    return fault ? andThen(charged, (refusal) => refusal ?? raise(fault, this.plan)) : charged;
  }

  private chargeLate(request: RateLimitRequest): MaybePromise<Refusal> {
    const { plan, late } = this;
    if (!late) return;
    const resolution = new Resolution(request, plan);
    return andThen(resolution.add(late), () => {
      const { claims, fault } = resolution;
      if (fault) raise(fault, plan);
      this.checkChosen(claims);
      return andThen(this.priced(claims, request), (priced) => this.bill.charge(priced, false));
    });
  }

  /** The claims with their costs, less the dry runs that have no sound one. */
  private priced(claims: RuleClaim[], request: RateLimitRequest): MaybePromise<RuleClaim[]> {
    const { cost } = this.plan;
    if (!cost || !claims.some(({ rule }) => rule.takesCost)) return claims;
    return attempt(
      () => andThen(cost.apply(claims, request), () => claims),
      (error) => {
        const isDryRun = claims.every(({ rule, dryRun }) => dryRun || !rule.takesCost);
        raise({ error, isDryRun }, this.plan);
        return claims.filter(({ rule }) => !rule.takesCost);
      },
    );
  }

  /** Asks the `skip` functions that could not answer early, and refunds the limits that they lift. */
  private liftSkipped(request: RateLimitRequest): MaybePromise<void> {
    if (!this.isSkipUndecided) return this.liftEachSkipped(request);
    return andThen(this.askSkip(this.runtime.skip, request), (isSkipped) => {
      if (!isSkipped) return this.liftEachSkipped(request);
      this.late = undefined;
      return this.bill.lift(() => true);
    });
  }

  private liftEachSkipped(request: RateLimitRequest): MaybePromise<void> {
    const rule = this.undecided?.pop();
    if (!rule) return;
    const lifted = andThen(this.askSkip(rule.skip, request, rule.dryRun), (isSkipped) =>
      isSkipped ? this.bill.lift((charged) => charged === rule) : undefined,
    );
    return andThen(lifted, () => this.liftEachSkipped(request));
  }

  private askSkip(
    skip: FromRequest<unknown> | undefined,
    request: RateLimitRequest,
    isDryRun: boolean = this.runtime.policies.dryRun,
  ): MaybePromise<unknown> {
    return attempt(
      () => skip && EarlyRequest.ask(skip, request),
      (error) => raise({ error, isDryRun }, this.plan),
    );
  }

  /** The checks that start-up could not make, because a function chose the limits. */
  private checkChosen(claims: readonly RuleClaim[]): void {
    const { hasPolicyFunction, hasCost, handler } = this.plan;
    if (hasPolicyFunction)
      checkRules(this.bill.claims.concat(claims).map(ruleOf), handler, hasCost);
  }
}
