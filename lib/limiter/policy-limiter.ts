import { readDuration } from '../core/loose-input.js';
import { rejection } from '../core/maybe-promise.js';
import { keyText } from '../policy/caller-key.js';
import type { CompiledPolicy } from '../policy/compiled-policy.js';
import type { Duration } from '../policy/limit.js';
import { isRefused } from '../stores/claim.js';
import { Adjustment } from './adjustment.js';
import {
  type Caller,
  type ConsumeOptions,
  FIELDS,
  isOptions,
  isRequest,
  type PeekOptions,
  readOptions,
  type RecordUsageOptions,
  type RefundOptions,
  type SelectOptions,
} from './call-options.js';
import type { Charge } from './charge/charge.js';
import { OpenReservation, type Reservation } from './charge/reservation.js';
import { type Decision, decisionOf } from './decision.js';
import { RateLimitException } from './rate-limit.exception.js';
import { type Selection, selectForKey, selectForRequest, type Selector } from './selection.js';
import { type Decided, type LimiterContext, ServiceTerms } from './service-terms.js';
import type { CallOrigin } from './telemetry/events.js';

/** How much of one limit a caller has used. */
export interface LimitUsage {
  /** Its `name`, or the default. */
  name: string;
  /** `'concurrency'` for a concurrency limit. */
  unit: string;
  /** Its amount for this caller. */
  limit: number;
  /** It includes open estimates, and may be above the limit. */
  used: number;
  /** What is left. It is 0 while the key is blocked. */
  remaining: number;
  /** The time until the whole limit is available again. */
  resetMs: number;
  /** How long the key is still locked out. */
  blockedMs: number;
}

const sparesGlobal: Selector['spares'] = ({ key }, hasCaller) => key === 'global' && hasCaller;

const SELECTORS = {
  usage: { ignoresSkip: false, needsAmounts: true },
  record: { ignoresSkip: false, needsAmounts: true },
  credit: { ignoresSkip: true, needsAmounts: true, spares: sparesGlobal },
  block: { ignoresSkip: true, needsAmounts: false, spares: sparesGlobal },
  reset: {
    ignoresSkip: true,
    needsAmounts: false,
    spares: (rule, hasCaller) => rule.period !== undefined || sparesGlobal(rule, hasCaller),
  },
} satisfies Record<string, Selector>;

/**
 * One policy, for use in code. `LimiterFactory.create` makes one. A bad argument rejects, and
 * changes nothing.
 */
export class PolicyLimiter {
  readonly #context: LimiterContext;
  readonly #consuming: ServiceTerms;
  readonly #reserving: ServiceTerms;
  readonly #peeking: ServiceTerms;

  /** @internal */
  constructor(context: LimiterContext, policies: readonly CompiledPolicy[]) {
    this.#context = context;
    this.#consuming = new ServiceTerms('consume', policies, context);
    this.#reserving = new ServiceTerms('reserve', policies, context);
    this.#peeking = new ServiceTerms('peek', policies, context);
  }

  /** Charges the cost if it fits, and tells how that went. A refusal costs nothing. */
  async tryConsume(caller?: Caller, options?: ConsumeOptions): Promise<Decision> {
    const call = this.#consuming.admit(caller, options);
    return call instanceof Promise ? call.then(decisionIn) : decisionOf(call.claims);
  }

  /**
   * Charges the cost.
   *
   * @throws RateLimitException If it is refused.
   */
  async consume(caller?: Caller, options?: ConsumeOptions): Promise<Decision> {
    const call = this.#consuming.admit(caller, options);
    return call instanceof Promise ? call.then(admittedIn) : admittedIn(call);
  }

  /**
   * Charges an estimate to be settled later, and holds the policy's concurrency slots until then.
   *
   * @throws RateLimitException If it is refused.
   */
  async reserve(caller?: Caller, options?: ConsumeOptions): Promise<Reservation> {
    const call = this.#reserving.admit(caller, options);
    return call instanceof Promise ? call.then(reservationIn) : reservationIn(call);
  }

  /** Tells whether the cost would fit, and what is left before it. It charges nothing. */
  async peek(caller?: Caller, options?: PeekOptions): Promise<Decision> {
    const call = this.#peeking.admit(caller, options);
    return call instanceof Promise ? call.then(decisionIn) : decisionIn(call);
  }

  /** Tells what a caller has used of each limit. It rejects with a 503 while the store is down. */
  async usage(caller?: Caller): Promise<LimitUsage[]> {
    const { claims } = (await this.#select(caller, undefined, SELECTORS.usage)).selection;
    await this.#context.engine.run('read', claims);
    return claims.map(({ rule: { name, unit }, limit, used, remaining, resetMs, blockedMs }) => ({
      name,
      unit,
      limit,
      used,
      remaining,
      resetMs,
      blockedMs,
    }));
  }

  /**
   * Charges what has already happened, even past the limit or while blocked. It returns false for a
   * repeated `id`, and rejects with a 503 while the store is down.
   */
  recordUsage(caller: Caller | undefined, options: RecordUsageOptions): Promise<boolean>;
  /** The same, for a policy that is all `'global'`. */
  recordUsage(options: RecordUsageOptions): Promise<boolean>;
  recordUsage(caller: unknown, options?: unknown): Promise<boolean> {
    return this.#adjust('record', FIELDS.recordUsage, caller, options);
  }

  /**
   * Gives back up to what is used now. It returns false for a repeated `id`, and rejects with a 503
   * while the store is down. It leaves `'global'` limits alone unless `only` names them.
   */
  refund(caller: Caller | undefined, options: RefundOptions): Promise<boolean>;
  /** The same, for a policy that is all `'global'`. */
  refund(options: RefundOptions): Promise<boolean>;
  refund(caller: unknown, options?: unknown): Promise<boolean> {
    return this.#adjust('credit', FIELDS.refund, caller, options);
  }

  /**
   * Forgets what a caller has used, and lifts a block. It leaves a quota's count and `'global'`
   * limits alone unless `only` names them.
   */
  async reset(caller?: Caller, options?: SelectOptions): Promise<void> {
    if (options === undefined && isOptions(caller))
      return this.reset(undefined, caller as SelectOptions);
    const { only } = readOptions(options ?? {}, FIELDS.select);
    const { claims, sparedQuotas } = (await this.#select(caller, only, SELECTORS.reset)).selection;
    const { engine } = this.#context;
    await engine.reset(claims);
    await engine.run('unblock', sparedQuotas);
  }

  /** Locks a caller out. It never shortens a block, and leaves `'global'` limits alone unless `only` names them. */
  async block(
    caller: Caller | undefined,
    duration: Duration,
    options?: SelectOptions,
  ): Promise<void> {
    const blockMs = readDuration(duration, 'The duration of a block');
    const { only } = readOptions(options ?? {}, FIELDS.select);
    const { claims } = (await this.#select(caller, only, SELECTORS.block)).selection;
    for (const claim of claims) claim.blockMs = blockMs;
    await this.#context.engine.run('block', claims);
  }

  async #adjust(
    operation: 'record' | 'credit',
    known: string[],
    caller: unknown,
    options: unknown,
  ): Promise<boolean> {
    if (options === undefined && isOptions(caller))
      return this.#adjust(operation, known, undefined, caller);
    const fields = readOptions(options, known);
    const adjustment = new Adjustment(operation, fields);
    if (!this.#context.enabled) return true;
    const { selection, origin } = await this.#select(caller, fields.only, SELECTORS[operation]);
    return adjustment.apply(this.#context.engine, selection, origin);
  }

  async #select(
    caller: unknown,
    only: unknown,
    selector: Selector,
  ): Promise<{ selection: Selection; origin: CallOrigin }> {
    const { enabled, reader } = this.#context;
    const terms = this.#peeking;
    const request = enabled && isRequest(caller) ? await reader.requestOf(caller) : undefined;
    const origin = { policies: terms.policies, key: keyText(caller) ?? undefined, request };
    if (!enabled) return { origin, selection: { claims: [], sparedQuotas: [], keys: [] } };
    const selection = request
      ? await selectForRequest(terms, request, only, selector)
      : selectForKey(terms, caller, only, selector, reader);
    return { origin, selection };
  }
}

function decisionIn({ claims }: Decided): Decision {
  return decisionOf(claims);
}

function refusalIn({ claims, view }: Decided): PromiseLike<never> {
  return rejection(new RateLimitException(decisionOf(claims), view));
}

function admittedIn(call: Decided): Decision | PromiseLike<never> {
  return isRefused(call.claims) ? refusalIn(call) : decisionOf(call.claims);
}

function reservationIn(call: Decided): Reservation | PromiseLike<never> {
  const { claims, charge } = call;
  return isRefused(claims) ? refusalIn(call) : new OpenReservation(charge as Charge, claims);
}
