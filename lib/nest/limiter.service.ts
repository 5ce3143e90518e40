import type { Observable } from 'rxjs';
import { invalid } from '../core/bounds.js';
import { memoize } from '../core/memoize.js';
import type {
  Caller,
  ConsumeOptions,
  PeekOptions,
  RecordUsageOptions,
  RefundOptions,
  SelectOptions,
} from '../limiter/call-options.js';
import type { Decision } from '../limiter/decision.js';
import { type LimitUsage, PolicyLimiter } from '../limiter/policy-limiter.js';
import type { Reservation } from '../limiter/charge/reservation.js';
import type { ChargeEvent, RateLimitEvent } from '../limiter/telemetry/events.js';
import type { Duration } from '../policy/limit.js';
import type { StoreHealth } from '../stores/store.js';
import type { Runtime } from './runtime.js';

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

  readonly #runtime: Runtime;
  /** By name. V8 looks up an object's property several times faster than a key of a `Map`. */
  readonly #limiters = Object.setPrototypeOf({}, null) as Record<string, PolicyLimiter | undefined>;
  readonly #limiterOfList = memoize((list) => this.#create(JSON.parse(list) as unknown[]));

  /** @internal */
  constructor(runtime: Runtime) {
    this.#runtime = runtime;
    this.events$ = runtime.engine.reporter.events$;
    this.charges$ = runtime.engine.reporter.charges$;
    for (const name of runtime.policies.named.keys()) this.#limiters[name] = this.#create([name]);
  }

  /**
   * Charges the cost.
   *
   * @throws RateLimitException If it is refused. From a handler that becomes a 429.
   */
  consume(policy: PolicyNames, caller?: Caller, options?: ConsumeOptions): Promise<Decision> {
    return this.#limiterOf(policy).consume(caller, options);
  }

  /** Charges the cost if it fits, and tells how that went. A refusal costs nothing. */
  tryConsume(policy: PolicyNames, caller?: Caller, options?: ConsumeOptions): Promise<Decision> {
    return this.#limiterOf(policy).tryConsume(caller, options);
  }

  /**
   * Charges an estimate to be settled later, and holds the policy's concurrency slots until then.
   *
   * @throws RateLimitException If it is refused.
   */
  reserve(policy: PolicyNames, caller?: Caller, options?: ConsumeOptions): Promise<Reservation> {
    return this.#limiterOf(policy).reserve(caller, options);
  }

  /** Tells whether the cost would fit, and what is left before it. It charges nothing. */
  peek(policy: PolicyNames, caller?: Caller, options?: PeekOptions): Promise<Decision> {
    return this.#limiterOf(policy).peek(caller, options);
  }

  /** Tells what a caller has used of each limit. It rejects with a 503 while the store is down. */
  usage(policy: PolicyNames, caller?: Caller): Promise<LimitUsage[]> {
    return this.#limiterOf(policy).usage(caller);
  }

  /**
   * Charges what has already happened, even past the limit or while blocked. It returns false for a
   * repeated `id`, and rejects with a 503 while the store is down.
   */
  recordUsage(
    policy: PolicyNames,
    caller: Caller | undefined,
    options: RecordUsageOptions,
  ): Promise<boolean>;
  /** The same, for a policy that is all `'global'`. */
  recordUsage(policy: PolicyNames, options: RecordUsageOptions): Promise<boolean>;
  recordUsage(
    policy: PolicyNames,
    caller?: Caller,
    options?: RecordUsageOptions,
  ): Promise<boolean> {
    return this.#limiterOf(policy).recordUsage(caller, options as RecordUsageOptions);
  }

  /**
   * Gives back up to what is used now. It returns false for a repeated `id`, and rejects with a 503
   * while the store is down. It leaves `'global'` limits alone unless `only` names them.
   */
  refund(policy: PolicyNames, caller: Caller | undefined, options: RefundOptions): Promise<boolean>;
  /** The same, for a policy that is all `'global'`. */
  refund(policy: PolicyNames, options: RefundOptions): Promise<boolean>;
  refund(policy: PolicyNames, caller?: Caller, options?: RefundOptions): Promise<boolean> {
    return this.#limiterOf(policy).refund(caller, options as RefundOptions);
  }

  /**
   * Forgets what a caller has used, and lifts a block. It leaves a quota's count and `'global'`
   * limits alone unless `only` names them.
   */
  reset(policy: PolicyNames, caller?: Caller, options?: SelectOptions): Promise<void> {
    return this.#limiterOf(policy).reset(caller, options);
  }

  /** Locks a caller out. It never shortens a block, and leaves `'global'` limits alone unless `only` names them. */
  block(
    policy: PolicyNames,
    caller: Caller | undefined,
    duration: Duration,
    options?: SelectOptions,
  ): Promise<void> {
    return this.#limiterOf(policy).block(caller, duration, options);
  }

  /** Asks the store now, within `storeTimeout`. It never rejects. */
  health(): Promise<StoreHealth> {
    const { enabled, engine } = this.#runtime;
    return enabled ? engine.store.health() : Promise.resolve({ up: true });
  }

  /**
   * Waits for the corrections that are under way, for at most ten times `storeTimeout`. Closing the
   * app does that too. Call it before a Lambda returns.
   */
  flush(): Promise<void> {
    return this.#runtime.engine.flush();
  }

  #limiterOf(policy: unknown): PolicyLimiter {
    return (typeof policy === 'string' && this.#limiters[policy]) || this.#limiterOfOther(policy);
  }

  #limiterOfOther(policy: unknown): PolicyLimiter {
    try {
      if (!Array.isArray(policy)) return this.#create([policy]);
      const areNames = policy.every((name) => typeof name === 'string');
      return areNames ? this.#limiterOfList(JSON.stringify(policy)) : this.#create(policy);
    } catch (error) {
      return rejecting(error);
    }
  }

  #create(names: unknown[]): PolicyLimiter {
    const runtime = this.#runtime;
    if (names.length === 0)
      throw invalid('LimiterService: the policy', 'a name or some names', names);
    const policies = [...new Set(names)].map((name) =>
      runtime.policies.find(name, 'LimiterService'),
    );
    return new PolicyLimiter(runtime, policies);
  }
}

/** A bad name must reject like any other bad argument, and not throw. */
function rejecting(error: unknown): PolicyLimiter {
  return new Proxy({} as PolicyLimiter, { get: () => () => Promise.reject(error as Error) });
}
