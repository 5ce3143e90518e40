import type { Pending } from '../core/maybe-promise.js';
import { type AddressKeyer, claimsOfKey, keyText } from '../policy/caller-key.js';
import { known, type View } from '../policy/early-request.js';
import type { RateLimitRequest } from '../policy/request.js';
import { type Resolution, resolve, type Step } from '../policy/resolution.js';
import { needsOutcome, type Rule, type RuleClaim, takesCost } from '../policy/rule.js';
import { isRefused } from '../stores/claim.js';
import { isQuota, type TicketTerms } from '../stores/holds/quota-claim.js';
import { Charge } from './charge/charge.js';
import { decisionOf, isEnforced } from './decision.js';
import { RateLimitException } from './rate-limit.exception.js';
import type { CallOrigin } from './telemetry/events.js';
import type { CallSoFar, Terms } from './terms.js';
import type { Wait } from './waiting/line.js';

const NO_CLAIMS: readonly RuleClaim[] = [];

const isSettledId = (claim: RuleClaim): boolean =>
  isEnforced(claim) && isQuota(claim) && claim.isSettledId;

/**
 * Admits one call: resolve, price, charge, report. Its `charge` then takes the corrections. The
 * service runs that once. The guard runs it before the app's guards, and again after them for what
 * was postponed. It is synchronous until a user's function or a server has to be waited for.
 */
export class Admission implements CallOrigin, CallSoFar {
  claims = NO_CLAIMS;
  isRefused = false;
  /** Made only if the call may have to be corrected, or somebody wants its final cost. */
  charge: Charge | undefined = undefined;
  /** What the pass before the app's guards leaves to the pass after them. */
  postponed: readonly Step[] | undefined = undefined;
  /** Whether a late `skip` has taken back limits. */
  hasLifted = false;
  skipsQuota = false;
  view: View | undefined = undefined;

  private bareKey: unknown = undefined;
  /** What a function threw before the guards. The attempt is counted first, so it is not free. */
  private fault: { error: unknown } | undefined = undefined;

  constructor(
    private readonly terms: Terms,
    public cost?: unknown,
    readonly meta?: unknown,
    readonly ticket?: TicketTerms,
  ) {}

  get policies(): readonly string[] {
    return this.terms.policies;
  }

  get key(): string | undefined {
    return keyText(this.bareKey) ?? undefined;
  }

  get request(): RateLimitRequest | undefined {
    return known(this.view);
  }

  /** Whether it may cost something other than 1. */
  get hasCost(): boolean {
    return this.terms.cost !== undefined || this.terms.settles;
  }

  /** For a call that has been refused. */
  get refusal(): RateLimitException {
    return new RateLimitException(decisionOf(this.claims), this.view);
  }

  runForKey(key: unknown, addresses: AddressKeyer, wait: Wait | undefined): Pending {
    const { items, steps } = this.terms;
    this.bareKey = key;
    return this.decide(claimsOfKey(steps.length > 0 ? items : [], key, addresses), wait);
  }

  /** The first pass, or else the one after the guards. Events get its view from then on. */
  run(request: View, wait?: Wait): Pending {
    const steps = this.view ? this.postponed : this.terms.steps;
    this.view = request;
    if (!steps) return;
    const found = resolve(steps, request, this.terms);
    return found instanceof Promise
      ? found.then(this.price.bind(this, wait))
      : this.price(wait, found);
  }

  private price(wait: Wait | undefined, found: Resolution): Pending {
    const { claims, lifted } = found;
    this.postponed = found.late;
    this.skipsQuota = found.skipsQuota;
    if (lifted) this.lift(lifted);
    for (const fault of found.faults ?? []) {
      if (fault.isDryRun) this.logDryRun(fault.error);
      else if (found.isEarly) this.fault ??= fault;
      else throw fault.error;
    }
    if (!this.terms.cost || !claims.some(takesCost)) return this.decide(claims, wait);
    const estimate = this.terms.cost.estimate(this.view as RateLimitRequest);
    if (estimate instanceof Promise) return this.decideOn(estimate, claims, wait);
    this.cost = estimate;
    return this.decide(claims, wait);
  }

  private async decideOn(
    estimate: Promise<unknown>,
    claims: readonly RuleClaim[],
    wait?: Wait,
  ): Promise<void> {
    try {
      this.cost = await estimate;
    } catch (error) {
      claims = this.withoutDryRuns(claims, error, (rest) => {
        if (rest.some(takesCost)) throw error;
      });
    }
    await this.decide(claims, wait);
  }

  private decide(claims: readonly RuleClaim[], wait: Wait | undefined): Pending {
    const { terms } = this;
    try {
      terms.prepare(this, claims);
    } catch (error) {
      claims = this.withoutDryRuns(claims, error, terms.prepare.bind(terms, this));
    }
    if (wait && terms.mayWait) return this.spendInTurn(claims, wait);
    return this.spend(claims, wait, !this.postponed);
  }

  /** The limits that do not wait are charged first, by themselves. */
  private async spendInTurn(claims: readonly RuleClaim[], wait: Wait): Promise<void> {
    const waiting = claims.filter(({ rule }) => this.terms.mayWait?.(rule));
    const prompt = claims.filter((claim) => !waiting.includes(claim));
    if (prompt.length > 0) await this.spend(prompt, undefined, false);
    if (!this.isRefused) await this.spend(waiting, wait, true);
  }

  /** @param isLast If not, a later refusal may take these claims back. */
  private spend(claims: readonly RuleClaim[], wait: Wait | undefined, isLast: boolean): Pending {
    const { engine, mode, settles } = this.terms;
    let isKept = settles || !isLast;
    for (let index = 0; index < claims.length; index++) {
      const claim = claims[index];
      const { rule } = claim;
      // Work that has an id may end in another process, which could not free its slot.
      if (rule.holdsSlots && this.ticket) claim.spending = 'nothing';
      else if (settles || !isLast || (mode === 'guard' && needsOutcome(rule))) {
        claim.spending = 'refundable';
        if (rule.count !== 'all' && rule.blockMs > 0) claim.pending = claim.cost;
      } else if (rule.holdsSlots) claim.spending = 'nothing';
      isKept ||= claim.spending === 'refundable' || rule.alertAt !== undefined;
    }
    const operation = mode === 'peek' ? mode : 'charge';
    const asking = wait ? engine.waitingRoom.charge(claims, wait) : engine.run(operation, claims);
    if (asking) return asking.then(this.report.bind(this, claims, isKept, isLast));
    return this.report(claims, isKept, isLast);
  }

  private report(claims: readonly RuleClaim[], isKept: boolean, isLast: boolean): Pending {
    const { terms, fault } = this;
    const { engine, mode } = terms;
    this.claims = this.claims.length === 0 ? claims : this.claims.concat(claims);
    this.isRefused = isRefused(claims);
    if (mode === 'peek') return;
    if (this.ticket && claims.some(isSettledId)) {
      throw new Error(`${terms.place}: this id has been settled, and cannot be reserved again`);
    }
    engine.reporter.decided(claims, this);
    if (this.isRefused) return this.charge?.refuse();
    if (isKept || engine.reporter.wantsCharges) this.charge ??= new Charge(this, terms);
    const { charge } = this;
    charge?.add(claims);
    if (isLast && !fault) return charge?.admit(this.cost);
    void charge?.review();
    if (fault) throw fault.error;
  }

  private lift(lifted: readonly Rule[] | 'all'): void {
    const isLifted = (rule: Rule): boolean => lifted === 'all' || lifted.includes(rule);
    this.claims = this.claims.filter(({ rule }) => !isLifted(rule));
    this.hasLifted = true;
    void this.charge?.lift(isLifted);
  }

  /**
   * A dry run must turn nobody away. So a step that has failed is tried again without those that
   * take a cost, and then without any. Only if it still fails is that the call's fault.
   */
  private withoutDryRuns(
    claims: readonly RuleClaim[],
    error: unknown,
    retry: (rest: readonly RuleClaim[]) => void,
  ): readonly RuleClaim[] {
    const unpriced = claims.filter((claim) => isEnforced(claim) || !takesCost(claim));
    const rest = unpriced.length < claims.length ? unpriced : claims.filter(isEnforced);
    if (rest.length === claims.length) throw error;
    try {
      retry(rest);
    } catch (again) {
      return this.withoutDryRuns(rest, again, retry);
    }
    this.logDryRun(error);
    return rest;
  }

  private logDryRun(error: unknown): void {
    this.terms.engine.reporter.fault(`A dry run on ${this.terms.place}`, error);
  }
}
