import type { Policy } from '../policy/limit.js';
import { LimiterService, type PolicyNames } from './limiter.service.js';
import { PolicyTerms } from './service-terms.js';
import type { LimiterContext } from './terms.js';

const METHODS = 'consume tryConsume reserve settle peek usage recordUsage refund reset block'.split(
  ' ',
);

type Methods = Omit<LimiterService, 'events$' | 'charges$' | 'health' | 'flush'>;

/** The methods of `LimiterService` for one policy, without their first argument. */
export type PolicyLimiter = {
  [Name in keyof Methods]: Methods[Name] extends (
    policy: PolicyNames,
    ...rest: infer Rest
  ) => infer Result
    ? (...rest: Rest) => Result
    : never;
};

/** Makes limiters for policies that are only known at run time. Inject it anywhere. */
export class LimiterFactory {
  readonly #context: LimiterContext;
  readonly #service: Record<string, Function>;

  /** @internal */
  constructor(context: LimiterContext) {
    this.#context = context;
    this.#service = new LimiterService(context) as never;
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
    const terms = new PolicyTerms(
      [this.#context.policies.compileNamed(name, policy)],
      this.#context,
    );
    const limiter: Record<string, unknown> = {};
    for (const method of METHODS)
      limiter[method] = this.#service[method].bind(this.#service, terms);
    return limiter as PolicyLimiter;
  }
}
