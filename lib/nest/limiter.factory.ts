import { PolicyLimiter } from '../limiter/policy-limiter.js';
import type { Policy } from '../policy/limit.js';
import type { Runtime } from './runtime.js';

/** Makes limiters for policies that are only known at run time. Inject it anywhere. */
export class LimiterFactory {
  readonly #runtime: Runtime;

  /** @internal */
  constructor(runtime: Runtime) {
    this.#runtime = runtime;
  }

  /**
   * Makes a limiter on the module's store. Budgets belong to the name and not to the object, so
   * making it again, with any amounts and in any process, carries on from what has been used.
   *
   * @throws If the policy is malformed.
   * @example
   * const limiter = factory.create(`tenant-${id}`, { key: 'global', limit: tenant.rpm, window: '1m' });
   * await limiter.consume();
   */
  create(name: string, policy: Policy): PolicyLimiter {
    const compiled = this.#runtime.policies.compileNamed(name, policy);
    return new PolicyLimiter(this.#runtime, [compiled]);
  }
}
