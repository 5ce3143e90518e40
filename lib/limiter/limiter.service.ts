import type { Observable } from 'rxjs';
import { invalid } from '../core/bounds.js';
import { readDuration } from '../core/loose-input.js';
import { andThen, rejection } from '../core/maybe-promise.js';
import { memoize } from '../core/memoize.js';
import type { Duration } from '../policy/limit.js';
import { isRefused } from '../stores/claim.js';
import { isQuota } from '../stores/holds/quota-claim.js';
import type { StoreHealth } from '../stores/store.js';
import { adjust, settleById } from './adjustment.js';
import {
  type Caller,
  type ConsumeOptions,
  type Correction,
  isOptions,
  type PeekOptions,
  readOptions,
  type RecordUsageOptions,
  type RefundOptions,
  type ReserveOptions,
  type SelectOptions,
  type SettleOptions,
} from './call-options.js';
import type { Charge } from './charge/charge.js';
import { OpenReservation, type Reservation } from './charge/reservation.js';
import { type Decision, decisionOf, type LimitUsage } from './decision.js';
import { RateLimitException } from './rate-limit.exception.js';
import { select } from './selection.js';
import { type Decided, PolicyTerms } from './service-terms.js';
import type { ChargeEvent, RateLimitEvent } from './telemetry/events.js';
import type { LimiterContext } from './terms.js';

/** The name of a policy, or the names of several, which are decided all or nothing. */
export type PolicyNames = string | readonly string[];

/**
 * The module's named policies, for use in code. A call reaches the same budget as the guard does.
 * A bad argument rejects, and changes nothing. Inject it anywhere.
 */
export class LimiterService {
  /** Refusals, alerts and outages. A subscriber's fault is logged, and never reaches a request. */
  readonly events$: Observable<RateLimitEvent>;
  /** The final cost of each call in this process, to feed a ledger of the app's own. */
  readonly charges$: Observable<ChargeEvent>;

  readonly #context: LimiterContext;
  /** By name. V8 looks up an object's property several times faster than a key of a `Map`. */
  readonly #named = Object.setPrototypeOf({}, null) as Record<string, PolicyTerms | undefined>;
  readonly #termsOfList = memoize((list) => this.#termsFor(JSON.parse(list) as unknown[]));

  /** @internal */
  constructor(context: LimiterContext) {
    this.#context = context;
    this.events$ = context.engine.reporter.events$;
    this.charges$ = context.engine.reporter.charges$;
    for (const name of context.policies.named.keys()) this.#named[name] = this.#termsFor([name]);
  }

  /**
   * Charges the cost.
   *
   * @throws RateLimitException If it is refused. From a handler that becomes a 429.
   */
  async consume(policy: PolicyNames, caller?: Caller, options?: ConsumeOptions): Promise<Decision> {
    const call = this.#termsOf(policy).consume.admit(caller, options);
    return call instanceof Promise ? call.then(admitted) : admitted(call);
  }

  /** Charges the cost if it fits, and tells how that went. A refusal costs nothing. */
  async tryConsume(
    policy: PolicyNames,
    caller?: Caller,
    options?: ConsumeOptions,
  ): Promise<Decision> {
    const call = this.#termsOf(policy).consume.admit(caller, options);
    return call instanceof Promise ? call.then(decided) : decisionOf(call.claims);
  }

  /**
   * Charges an estimate to be settled later, and holds the policy's concurrency slots until then.
   * With `id` and `holdFor`, its hold on quotas outlives this process, and it takes no slot.
   *
   * @throws RateLimitException If it is refused.
   */
  async reserve(
    policy: PolicyNames,
    caller?: Caller,
    options?: ReserveOptions,
  ): Promise<Reservation> {
    const call = this.#termsOf(policy).reserve.admit(caller, options);
    if (call instanceof Promise || isRefused(call.claims)) return andThen(call, reserved);
    // V8 need not look for a `then` on an object that it has just seen made.
    return new OpenReservation(call.charge as Charge, call.claims);
  }

  /**
   * Charges the quotas for work that any process reserved under this `id`, and releases its hold. It
   * returns false if the id had been settled, and rejects with a 503 while the store is down.
   */
  async settle(policy: PolicyNames, ...call: Correction<SettleOptions>): Promise<boolean> {
    return settleById(this.#termsOf(policy).peek, call[0], call[1]);
  }

  /** Tells whether the cost would fit, and what is left before it. It charges nothing. */
  async peek(policy: PolicyNames, caller?: Caller, options?: PeekOptions): Promise<Decision> {
    return andThen(this.#termsOf(policy).peek.admit(caller, options), decided);
  }

  /** Tells what a caller has used of each limit. It rejects with a 503 while the store is down. */
  async usage(policy: PolicyNames, caller?: Caller): Promise<LimitUsage[]> {
    const { claims } = await select(this.#termsOf(policy).peek, 'read', caller, undefined);
    await this.#context.engine.run('read', claims);
    return claims.map((claim) => {
      const { rule, limit, used, remaining, resetMs, blockedMs } = claim;
      const held = isQuota(claim) ? claim.held : 0;
      return { name: rule.name, unit: rule.unit, limit, used, held, remaining, resetMs, blockedMs };
    });
  }

  /**
   * Charges what has already happened, even past the limit or while blocked. It returns false for a
   * repeated `id`, and rejects with a 503 while the store is down.
   */
  async recordUsage(
    policy: PolicyNames,
    ...call: Correction<RecordUsageOptions>
  ): Promise<boolean> {
    return adjust(this.#termsOf(policy).peek, 'record', call[0], call[1]);
  }

  /**
   * Gives back up to what is used now. It returns false for a repeated `id`, and rejects with a 503
   * while the store is down. It leaves `'global'` limits alone unless `only` names them.
   */
  async refund(policy: PolicyNames, ...call: Correction<RefundOptions>): Promise<boolean> {
    return adjust(this.#termsOf(policy).peek, 'credit', call[0], call[1]);
  }

  /**
   * Forgets what a caller has used, and lifts a block. It leaves a quota's count and `'global'`
   * limits alone unless `only` names them.
   */
  async reset(policy: PolicyNames, caller?: Caller, options?: SelectOptions): Promise<void> {
    if (options === undefined && isOptions(caller))
      return this.reset(policy, undefined, caller as SelectOptions);
    const { only } = readOptions(options ?? {}, 'select');
    const { peek } = this.#termsOf(policy);
    const { claims, sparedQuotas } = await select(peek, 'reset', caller, only);
    await this.#context.engine.reset(claims);
    await this.#context.engine.run('unblock', sparedQuotas);
  }

  /** Locks a caller out. It never shortens a block, and leaves `'global'` limits alone unless `only` names them. */
  async block(
    policy: PolicyNames,
    caller: Caller | undefined,
    duration: Duration,
    options?: SelectOptions,
  ): Promise<void> {
    const blockMs = readDuration(duration, 'The duration of a block');
    const { only } = readOptions(options ?? {}, 'select');
    const { claims } = await select(this.#termsOf(policy).peek, 'block', caller, only);
    for (const claim of claims) claim.blockMs = blockMs;
    await this.#context.engine.run('block', claims);
  }

  /** Asks the store now, within `storeTimeout`. It never rejects. */
  async health(): Promise<StoreHealth> {
    const { enabled, engine } = this.#context;
    return (enabled ? engine.store.health?.() : undefined) ?? { up: true };
  }

  /**
   * Waits for the corrections that are under way, for at most ten times `storeTimeout`. Closing the
   * app does that too. Call it before a Lambda returns.
   */
  flush(): Promise<void> {
    return this.#context.engine.flush();
  }

  #termsOf(policy: unknown): PolicyTerms {
    if (typeof policy === 'string') return this.#named[policy] ?? this.#termsFor([policy]);
    return policy instanceof PolicyTerms ? policy : this.#termsOfOther(policy);
  }

  #termsOfOther(policy: unknown): PolicyTerms {
    if (!Array.isArray(policy)) return this.#termsFor([policy]);
    if (policy.length === 0)
      throw invalid('LimiterService: the policy', 'a name or some names', policy);
    const areNames = policy.every((name) => typeof name === 'string');
    return areNames ? this.#termsOfList(JSON.stringify(policy)) : this.#termsFor(policy);
  }

  #termsFor(names: unknown[]): PolicyTerms {
    const { policies } = this.#context;
    const found = [...new Set(names)].map((name) => policies.find(name, 'LimiterService'));
    return new PolicyTerms(found, this.#context);
  }
}

function decided({ claims }: Decided): Decision {
  return decisionOf(claims);
}

function refused({ claims, view }: Decided): PromiseLike<never> {
  return rejection(new RateLimitException(decisionOf(claims), view));
}

function admitted(call: Decided): Decision | PromiseLike<never> {
  return isRefused(call.claims) ? refused(call) : decisionOf(call.claims);
}

function reserved(call: Decided): Reservation | PromiseLike<never> {
  const { claims, charge } = call;
  return isRefused(claims) ? refused(call) : new OpenReservation(charge as Charge, claims);
}
