import { andThen, both, type Pending } from '../../core/maybe-promise.js';
import { amountInUnit, readAmounts } from '../../policy/cost.js';
import { needsOutcome, type Rule, type RuleClaim } from '../../policy/rule.js';
import { isRefused } from '../../stores/claim.js';
import { timeOf } from '../../stores/holds/quota-claim.js';
import { type Decision, decisionOf } from '../decision.js';
import type { Engine } from '../engine.js';
import { RateLimitException } from '../rate-limit.exception.js';
import type { CallOrigin } from '../telemetry/events.js';
import { logFault } from '../../log.js';
import type { Terms } from '../terms.js';
import type { Wait } from '../waiting/line.js';
import { chargeOfWork, isNothing } from '../work-id.js';
import { LimitCharge } from './limit-charge.js';
import { type Accuracy, type Facts, isFinal } from './owed.js';
import { QuotaCharge } from './quota-charge.js';
import { Statement } from './statement.js';
import type { Listing } from './unsettled.js';

export const ACTUAL_COST = 'The actual cost';

/** For a call that is over, and whose outcome takes nothing back. */
const ALL_COUNT: readonly Rule[] = [];
const NO_CLAIMS: readonly RuleClaim[] = [];
const NO_LIMITS: readonly LimitCharge[] = [];

/**
 * What one call pays. Each method notes a fact. The charge then brings the store to what
 * `amountOwed` makes of the facts, and tells whoever waits for the final cost.
 */
export class Charge {
  readonly engine: Engine;

  private limits = NO_LIMITS;
  private readonly facts: Facts = {
    state: 'held',
    actual: undefined,
    accuracy: 'exact',
    settledBy: undefined,
    uncounted: undefined,
    isOverdue: false,
  };
  /** The latest cost as the app gave it, with the units that no limit counts. */
  private cost: unknown = undefined;
  /** Whether its estimate is for a handler that has not started. */
  private awaitsHandler: boolean;
  private listing: Listing | undefined = undefined;
  private statement: Statement | undefined = undefined;
  /** The latest operation, if any had to wait for the store. The next one waits for it. */
  private latest: Promise<unknown> | undefined = undefined;

  constructor(
    readonly origin: CallOrigin,
    private readonly terms: Terms,
  ) {
    this.engine = terms.engine;
    if (terms.settles || terms.cost?.isEstimate) this.facts.accuracy = 'estimated';
    // A call may pay an estimate on the limits that do not wait, and then leave the line.
    this.awaitsHandler = terms.settles && terms.cost !== undefined;
  }

  /** The first settle or cancel wins. */
  get isClosed(): boolean {
    return this.facts.state === 'settled' || this.facts.state === 'void';
  }

  /** Whether the way that its request ends may change it, or is waited for. */
  get dependsOnEnd(): boolean {
    const { facts, limits, terms } = this;
    const isAwaited = !this.isClosed && (terms.settles || this.isWatched);
    return !facts.uncounted && (isAwaited || limits.some(({ rule }) => needsOutcome(rule)));
  }

  /** Whether `charges$`, the alerts or the store want to hear when it is final. */
  private get isWatched(): boolean {
    for (let index = 0; index < this.limits.length; index++)
      if (this.limits[index].isWatched) return true;
    return this.engine.reporter.wantsCharges;
  }

  get isMetered(): boolean {
    return this.facts.settledBy === 'meter';
  }

  /** Takes the claims of a pass that has admitted the call. {@link review} or {@link admit} follows. */
  add(claims: readonly RuleClaim[]): void {
    const added = claims.length === 1 ? [admittedBy(claims[0])] : claims.map(admittedBy);
    this.limits = this.limits.length === 0 ? added : this.limits.concat(added);
    this.reopen();
  }

  /** Every limit has admitted the call, at this cost. */
  admit(cost: unknown): Pending {
    this.cost = cost;
    return this.terms.settles ? this.review() : this.close('settled');
  }

  /** Every guard has passed, so what it holds is now for the handler's work. */
  awaitHandler(): void {
    if (this.facts.state === 'kept') this.resume();
    this.awaitsHandler = true;
  }

  /** The handler is about to run. What was given back is charged again, or its refusal is thrown. */
  start(): Pending {
    if (!this.limits.some(isShort)) return this.resume();
    const lackOf = (limit: LimitCharge): number | false =>
      isShort(limit) && limit.claim.cost - limit.held;
    return this.take(lackOf, () => this.resume(), undefined, this.origin).then((decision) => {
      if (!decision.allowed) throw new RateLimitException(decision, this.origin.request);
    });
  }

  /** Charges more on all the limits, or on none. A cost that is given meanwhile includes it. */
  extend(more: unknown): Promise<Decision> {
    const amounts = readAmounts(more, this.limits, 'The cost given to extend()');
    return this.take(({ takesMore, rule }) => takesMore && amountInUnit(amounts, rule.unit));
  }

  /** Brings what is held to `total` if that fits, and leaves the charge open. */
  resize(total: unknown, wait: Wait): Promise<Decision> {
    const amounts = readAmounts(total, this.limits, 'The cost of the stream so far');
    const lackOf = (limit: LimitCharge): number | false =>
      Math.max(limit.lackOf(amounts), 0) || false;
    return this.take(lackOf, () => this.isClosed || this.price(total, 'estimated'), wait);
  }

  /** A meter takes over settling it, so a cost is to come even if none was expected any more. */
  meter(): void {
    this.facts.settledBy = 'meter';
    this.facts.state = 'held';
    void this.update();
  }

  /** It throws if the cost is bad. */
  settle(actual: unknown, accuracy: Accuracy, by?: 'hand'): Pending {
    if (this.isClosed) return;
    this.price(actual, accuracy);
    this.facts.settledBy ??= by;
    this.facts.isOverdue = false;
    return this.close(this.origin.ticket && isNothing(actual) ? 'void' : 'settled');
  }

  /** `'settled'` makes what it holds final, if no cost has been given. */
  close(state: 'settled' | 'void'): Pending {
    this.facts.state = state;
    // With no handler to wait for, the call is over too.
    if (this.terms.mode !== 'guard') this.facts.uncounted = ALL_COUNT;
    return this.update();
  }

  cancel(): Pending {
    if (!this.isClosed) return this.close('void');
  }

  /** A later limit has refused the call, or could not be decided. Its claims then show the refunds. */
  refuse(): Pending {
    this.facts.uncounted = ALL_COUNT;
    return andThen(this.close('void'), () => {
      for (const { claim, answer } of this.limits) claim.updateFrom(answer);
    });
  }

  /** No settle is expected any more. It throws if `actual` is bad. */
  keep(actual?: unknown): Pending {
    if (!this.isClosed) {
      if (actual !== undefined) this.price(actual, 'exact');
      this.facts.state = this.awaitsHandler ? 'lapsed' : 'kept';
    }
    return this.update();
  }

  /** It has been open for too long, or the app is closing. */
  expire(): Pending {
    this.facts.isOverdue = true;
    return this.keep();
  }

  /** The handler and the response are done. @param uncounted See {@link Facts.uncounted}. */
  end(uncounted: readonly Rule[]): Pending {
    this.facts.uncounted = uncounted;
    return this.update();
  }

  /** Gives back all that was charged on limits that turn out not to apply. */
  lift(isLifted: (rule: Rule) => boolean): Pending {
    return this.split(isLifted).refuse();
  }

  /**
   * The charge of a further try, which pays its own cost and takes over the count and the slots.
   *
   * @param priceThisTry The next try waits for it, since it may leave room.
   */
  next(estimate: unknown, priceThisTry: () => Pending): Charge {
    const next = this.split((rule) => !rule.takesCost);
    next.limits = next.limits.concat(this.limits.map(({ claim }) => limitChargeOf(claim)));
    next.latest = both(priceThisTry(), this.update()) ?? undefined;
    next.cost = estimate;
    next.facts.state = 'lapsed';
    return next;
  }

  /** For keys that have been reset. */
  forgetLocal(reset: readonly RuleClaim[]): void {
    for (const limit of this.limits) limit.forgetLocal(reset);
  }

  /** Tells the store, `charges$` and the alerts of what is final, and has the rest waited for. */
  review(): Pending {
    if (this.isWatched) return this.announce();
    if (this.listing) this.engine.unsettled.unlist(this.listing);
  }

  private announce(): Pending {
    const { engine, facts, limits, origin } = this;
    let isOpen = facts.state === 'held';
    // Work that has an id never pays its estimate.
    let isCostOpen = origin.ticket ? !this.isClosed : isOpen;
    for (const limit of limits) {
      const isLimitFinal = isFinal(limit.rule, facts);
      limit.sendLocal(engine.store, isLimitFinal);
      void limit.arrival()?.then(() => this.update());
      isOpen ||= !isLimitFinal;
      isCostOpen ||= isLimitFinal ? !limit.isTaken : limit.rule.takesCost;
    }
    if (origin.ticket) isOpen &&= limits.some(({ isWatched }) => isWatched);
    if (isOpen) this.listing = engine.unsettled.list(this, this.listing);
    else if (this.listing) engine.unsettled.unlist(this.listing);
    if (engine.reporter.wantsCharges && !isCostOpen) this.emit();
    let asking: Pending = undefined;
    for (const limit of limits) {
      if (limit.rule.alertAt && limit.isTaken && !limit.isVoid)
        asking = both(asking, engine.alerts.check(limit.answer, origin));
    }
    return asking;
  }

  private emit(): void {
    const { facts, limits, origin } = this;
    const cost = (this.statement ??= new Statement()).update(limits, this.cost, facts.state);
    if (!cost) return;
    const taken = limits.flatMap((limit) => (limit instanceof QuotaCharge && limit.taken) || []);
    const charge = origin.ticket
      ? chargeOfWork(origin.ticket.id, taken, cost, origin)
      : { id: undefined, time: timeOf(taken), cost };
    const estimated = facts.accuracy !== 'exact';
    this.engine.reporter.charged({ kind: 'call', estimated, ...charge }, origin);
  }

  private split(moves: (rule: Rule) => boolean): Charge {
    const other = new Charge(this.origin, this.terms);
    other.limits = this.limits.filter(({ rule }) => moves(rule));
    other.latest = this.latest;
    this.limits = this.limits.filter(({ rule }) => !moves(rule));
    return other;
  }

  private price(cost: unknown, accuracy: Accuracy): void {
    const actual = (this.facts.actual = readAmounts(cost, this.limits, ACTUAL_COST));
    // What is held stands where it is more, and so does its price in the units that no limit counts.
    if (accuracy !== 'partial' || !this.limits.some((limit) => limit.lackOf(actual) < 0))
      this.cost = cost;
    this.facts.accuracy = accuracy;
  }

  private resume(): void {
    this.awaitsHandler = false;
    this.reopen();
    void this.review();
  }

  private reopen(): void {
    const { facts } = this;
    facts.uncounted = undefined;
    facts.isOverdue = false;
    if (!this.isClosed) facts.state = 'held';
  }

  /** In its turn, charges each limit the amount that it is given, if all of those fit. */
  private take(
    amountFor: (limit: LimitCharge) => number | false,
    onFit?: () => unknown,
    wait?: Wait,
    origin?: CallOrigin,
  ): Promise<Decision> {
    const { engine, latest } = this;
    const taking = async (): Promise<Decision> => {
      const limits = this.limits.filter((limit) => amountFor(limit) !== false);
      const claims = limits.map((limit) => limit.claim.another(amountFor(limit) as number));
      await (wait ? engine.waitingRoom.charge(claims, wait) : engine.run('charge', claims));
      engine.reporter.decided(claims, origin);
      if (!isRefused(claims)) {
        limits.forEach((limit, index) => limit.add(claims[index]));
        onFit?.();
      }
      await this.reconcile(onFit !== undefined);
      return decisionOf(claims);
    };
    const decision = latest ? latest.then(taking) : taking();
    this.latest = decision.catch(() => void this.review());
    return decision;
  }

  /** Never fails. `flush` waits for it. */
  private update(): Pending {
    try {
      const updating = this.latest?.then(this.reconcile.bind(this, true)) ?? this.reconcile(true);
      if (updating) return (this.latest = this.engine.corrections.add(updating.catch(logSettling)));
    } catch (error) {
      logSettling(error);
    }
  }

  /** Corrects the store to what is owed. @param isCostsTurn If not, earlier extensions may follow. */
  private reconcile(isCostsTurn: boolean): Pending {
    const { engine, facts, limits } = this;
    let corrections = NO_CLAIMS;
    for (let index = 0; index < limits.length; index++)
      corrections = limits[index].correct(facts, corrections);
    // An open charge now holds that cost, and may be extended from there.
    if (isCostsTurn && !this.isClosed) facts.actual = undefined;
    if (corrections.length === 0) return this.review();
    const asking = engine.run('settle', corrections);
    if (!asking) return this.file(limits, corrections, false);
    return asking.then(this.file.bind(this, limits, corrections, true));
  }

  /** @param hasWaited If so, the facts may have changed meanwhile. */
  private file(
    limits: readonly LimitCharge[],
    answers: readonly RuleClaim[],
    hasWaited: boolean,
  ): Pending {
    for (let index = 0; index < limits.length; index++) limits[index].file(answers);
    return hasWaited ? this.reconcile(false) : this.review();
  }
}

function logSettling(error: unknown): void {
  logFault('Settling', error);
}

function admittedBy(claim: RuleClaim): LimitCharge {
  return limitChargeOf(claim).add(claim);
}

function limitChargeOf(claim: RuleClaim): LimitCharge {
  return claim.calendar ? new QuotaCharge(claim) : new LimitCharge(claim);
}

/** Whether some of what admitted the call has been given back. */
function isShort({ isVoid, isCounted, held, claim }: LimitCharge): boolean {
  return isVoid || (isCounted && held < claim.cost);
}
