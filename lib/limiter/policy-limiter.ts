import { readDuration } from '../core/loose-input.js';
import { andThen, type MaybePromise } from '../core/maybe-promise.js';
import type { CompiledPolicy } from '../policy/compiled-policy.js';
import { applyCost, checkCostForm } from '../policy/cost.js';
import type { Duration } from '../policy/limit.js';
import type { FromRequest } from '../policy/request.js';
import type { RuleClaim } from '../policy/rule-claim.js';
import type { Verdict } from '../stores/store.js';
import {
  type Caller,
  CONSUME_FIELDS,
  type ConsumeOptions,
  isOptions,
  PEEK_FIELDS,
  type PeekOptions,
  readOptions,
  select,
  SELECT_FIELDS,
  type SelectOptions,
} from './call-options.js';
import {
  type CallerClaims,
  type CallerReader,
  claimsOfKey,
  claimsOfRequest,
} from './caller-claims.js';
import { type Decision, decisionOf, type Ruling } from './decision.js';
import type { Engine } from './engine.js';
import { Holdings } from './holdings.js';
import { RateLimitException } from './rate-limit.exception.js';
import { Reservation } from './reservation.js';
import { Waiter } from './waiting/waiter.js';

/** What all the limiters of one app share. */
export interface LimiterContext {
  readonly engine: Engine;
  readonly reader: CallerReader;
  readonly enabled: boolean;
  readonly skip: FromRequest<unknown> | undefined;
}

type Verb = 'consume' | 'reserve' | 'peek';

/**
 * One policy, for use in code. `LimiterFactory.create` makes one. A bad argument rejects, and
 * changes nothing.
 */
export class PolicyLimiter {
  readonly #policy: CompiledPolicy;
  readonly #context: LimiterContext;

  /** @internal */
  constructor(policy: CompiledPolicy, context: LimiterContext) {
    this.#policy = policy;
    this.#context = context;
  }

  /** Charges the cost if it fits, and tells how that went. A refusal costs nothing. */
  async tryConsume(caller?: Caller, options?: ConsumeOptions): Promise<Decision> {
    const ruling = this.#decide('consume', caller, options);
    return decisionOf(ruling instanceof Promise ? await ruling : ruling);
  }

  /**
   * Charges the cost.
   *
   * @throws RateLimitException If it is refused.
   */
  async consume(caller?: Caller, options?: ConsumeOptions): Promise<Decision> {
    const ruling = this.#decide('consume', caller, options);
    return admitted(decisionOf(ruling instanceof Promise ? await ruling : ruling));
  }

  /**
   * Charges an estimate to be settled later, and holds the policy's concurrency slots until then.
   *
   * @throws RateLimitException If it is refused.
   */
  async reserve(caller?: Caller, options?: ConsumeOptions): Promise<Reservation> {
    const ruling = this.#decide('reserve', caller, options);
    const holdings = new Holdings(this.#context.engine);
    holdings.add(ruling instanceof Promise ? await ruling : ruling);
    const reservation = new Reservation(holdings, true);
    admitted(reservation.decision);
    return reservation;
  }

  /** Tells whether the cost would fit, and what is left before it. It charges nothing. */
  async peek(caller?: Caller, options?: PeekOptions): Promise<Decision> {
    return decisionOf(await this.#decide('peek', caller, options));
  }

  /** Forgets what a caller has used, and lifts a block. It leaves `'global'` limits alone. */
  async reset(caller?: Caller, options?: SelectOptions): Promise<void> {
    await this.#context.engine.run('reset', await this.#select(caller, options));
  }

  /** Locks a caller out. It never shortens a block, and leaves `'global'` limits alone. */
  async block(
    caller: Caller | undefined,
    duration: Duration,
    options?: SelectOptions,
  ): Promise<void> {
    const blockMs = readDuration(duration, 'The duration of a block');
    const claims = await this.#select(caller, options);
    await this.#context.engine.run(
      'block',
      claims.map((claim) => ({ ...claim, blockMs })),
    );
  }

  #decide(verb: Verb, caller: unknown, given: unknown): MaybePromise<Ruling> {
    const known = verb === 'peek' ? PEEK_FIELDS : CONSUME_FIELDS;
    const { reader, enabled, skip } = this.#context;
    const policy = this.#policy;
    if (typeof caller !== 'object' || caller === null) {
      const options = readOptions(given, known);
      const claims = enabled ? claimsOfKey(policy, policy.rules, caller, reader) : [];
      return this.#rule(verb, claims, options, undefined);
    }
    if (given === undefined && isOptions(caller, known))
      return this.#decide(verb, undefined, caller);
    const options = readOptions(given, known);
    if (!enabled) return this.#rule(verb, [], options, undefined);
    return andThen(claimsOfRequest(policy, caller, reader, skip), (asker) =>
      this.#rule(verb, asker.claims, options, asker),
    );
  }

  #rule(
    verb: Verb,
    claims: RuleClaim[],
    options: Record<string, unknown>,
    asker: CallerClaims | undefined,
  ): MaybePromise<Ruling> {
    const { engine } = this.#context;
    const { cost } = options;
    if (cost !== undefined && !claims.some(takesCost)) checkCostForm(cost, 'cost');
    if (cost !== undefined || verb !== 'peek')
      applyCost(claims, cost === undefined ? 1 : cost, 'cost');
    if (verb === 'peek')
      return andThen(engine.run('peek', claims), (verdicts) => ({ claims, verdicts }));

    for (const claim of claims) {
      if (verb === 'reserve') claim.take = 'refundable';
      else if (claim.budget.holdsSlots) claim.take = 'nothing';
    }
    const answer = this.#charge(claims, options);
    if (answer instanceof Promise)
      return answer.then((verdicts) => this.#report(claims, verdicts, asker));
    return this.#report(claims, answer, asker);
  }

  #charge(claims: RuleClaim[], options: Record<string, unknown>): MaybePromise<Verdict[]> {
    const { engine } = this.#context;
    const signal = options.signal as AbortSignal | undefined;
    const maxWaitMs =
      options.maxWait === undefined ? 0 : readDuration(options.maxWait, 'maxWait', 0);
    signal?.throwIfAborted();
    if (maxWaitMs === 0 || claims.every(({ dryRun }) => dryRun))
      return engine.run('charge', claims);
    return new Waiter(engine.waitingRoom, claims, maxWaitMs, signal).wait();
  }

  #report(claims: RuleClaim[], verdicts: Verdict[], asker: CallerClaims | undefined): Ruling {
    const ruling = { claims, verdicts };
    this.#context.engine.reporter.decided(ruling, asker);
    return ruling;
  }

  /** The claims that `reset` and `block` act on. */
  async #select(caller: unknown, given: unknown): Promise<readonly RuleClaim[]> {
    if (given === undefined && isOptions(caller, SELECT_FIELDS))
      return this.#select(undefined, caller);
    const { only } = readOptions(given, SELECT_FIELDS);
    const { reader, enabled } = this.#context;
    const policy = this.#policy;
    const { place } = policy.scope;
    if (!enabled) return [];
    if (typeof caller === 'object' && caller !== null) {
      const { claims } = await claimsOfRequest(policy, caller, reader, false);
      return select(claims, ({ rule }) => rule.name, only, place).filter(isCallersOwn);
    }
    const rules = policy.choose ? [] : select(policy.rules, ({ name }) => name, only, place);
    const claims = claimsOfKey(policy, rules, caller, reader);
    return caller === undefined ? claims : claims.filter(isCallersOwn);
  }
}

const takesCost = ({ rule }: RuleClaim): boolean => rule.takesCost;
const isCallersOwn = ({ rule }: RuleClaim): boolean => rule.key !== 'global';

function admitted(decision: Decision): Decision {
  if (!decision.allowed) throw new RateLimitException(decision);
  return decision;
}
