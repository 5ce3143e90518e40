import { createParamDecorator, type Type } from '@nestjs/common';
import type { Cost } from '../policy/cost.js';
import type { Duration, Key, Numeric, Policy } from '../policy/limit.js';
import type { FromRequest, RateLimitRequest, RequestBody, RequestUser } from '../policy/request.js';
import { admittedCall } from './calls/call.js';
import { bindGuard } from './discovery/bindings.js';
import { type Declarations, declare } from './discovery/declarations.js';
import { hideParameterType } from './internals/framework.js';

/** A cost that is estimated up front, and corrected once the handler has given its result. */
export interface CostEstimate<Body = RequestBody, Result = RequestBody, User = RequestUser> {
  /** Charged before the handler runs, so that parallel calls cannot overshoot. */
  estimate: Cost | FromRequest<Cost, Body, User>;
  /**
   * The true cost, from the handler's result. For an Observable or an async iterable it gets each
   * item, and the last cost wins. `undefined` keeps the estimate. A fault in it is logged, and
   * never breaks the response.
   */
  actual?: (
    result: Result,
    request: RateLimitRequest<Body, User>,
  ) => Cost | null | undefined | PromiseLike<Cost | null | undefined>;
  /** The true cost of a call whose handler threw. `undefined` keeps the estimate. */
  actualOnError?: (
    error: unknown,
    request: RateLimitRequest<Body, User>,
  ) => Cost | null | undefined | PromiseLike<Cost | null | undefined>;
}

/** Options of {@link WaitForBudget}. Each may be a function of the request. */
export interface WaitOptions<Body = RequestBody, User = RequestUser> {
  /** How long a request may wait for its cost to fit. */
  maxWait: Duration | FromRequest<Duration, Body, User>;
  /** Of the calls that wait in this process, a higher one goes first. Defaults to 0. */
  priority?: Numeric | FromRequest<Numeric | undefined, Body, User>;
  /** Within a priority, the tenant that has been served least goes first. */
  tenant?: Key | FromRequest<Key | null | undefined, Body, User>;
}

function decorator(change: (declarations: Declarations) => void): ClassDecorator & MethodDecorator {
  return (target: object, method?: string | symbol, descriptor?: PropertyDescriptor): void => {
    if (
      method !== undefined &&
      (typeof target === 'function' || typeof descriptor?.value !== 'function')
    ) {
      const { name } = typeof target === 'function' ? target : target.constructor;
      throw new TypeError(
        `A rate limit decorator on ${name}.${String(method)} would never run. Put it on a handler, which is an ordinary method`,
      );
    }
    declare(target, method, change);
    bindGuard(method === undefined ? target : target.constructor);
  };
}

/**
 * Limits a handler, or each handler of a class. The nearest wins: method, class, then the module's
 * `default`. Two on one target add up.
 *
 * @param policies Limits, lists, functions, or names from the module's `policies`. An inline limit
 *   is counted per handler, and a named policy is shared by all who name it.
 * @example
 * \@RateLimit({ limit: 5, window: '1m' }, { key: 'user', limit: 1000, window: '1d' })
 */
export function RateLimit<Body = RequestBody, User = RequestUser>(
  ...policies: (Policy<Body, User> | string)[]
): ClassDecorator & MethodDecorator {
  return decorator((declarations) => {
    // With no argument it would quietly replace the default by nothing, so it is made an error.
    const given = policies.length > 0 ? policies : [undefined];
    // Decorators are applied from the bottom up.
    declarations.policies = [...given, ...(declarations.policies ?? [])];
  });
}

/** Exempts a handler or a class from every limit further out, `always` too. */
export function SkipRateLimit(): ClassDecorator & MethodDecorator {
  // `@SkipThrottle(false)` means the opposite, so an argument must not be ignored.
  if (arguments.length > 0) throw new TypeError('@SkipRateLimit() takes no argument');
  return decorator((declarations) => void (declarations.skips = true));
}

/**
 * Says what a request costs on each limit whose unit is not `'requests'`. Those limits are charged
 * after the app's guards. A request that has no sound cost gets a 400.
 *
 * @param cost A cost, a function, a `CostEstimate`, or the class of a provider that is one.
 * @example
 * \@TokenCost<ChatRequest, ChatReply>({
 *   estimate: ({ body }) => body.prompt.length / 4 + Math.max(body.max_tokens ?? 1024, 0),
 *   actual: (reply) => reply.usage.total_tokens,
 * })
 */
export function TokenCost<Body = RequestBody, Result = RequestBody, User = RequestUser>(
  cost:
    | CostEstimate<Body, Result, User>
    | Type<CostEstimate<Body, Result, User>>
    | FromRequest<Cost, Body, User>
    | Cost,
): MethodDecorator {
  const apply = decorator((declarations) => void (declarations.costs ??= []).push(cost));
  return (target, method, descriptor) => {
    if (method === undefined) {
      throw new TypeError(
        `@TokenCost on the class ${(target as Function).name}: put it on each method`,
      );
    }
    apply(target, method, descriptor);
  };
}

/**
 * Has a request wait its turn on the handler's own limits, after the app's guards, where it would
 * be refused. `always` and limits that count failures do not wait.
 *
 * @example
 * \@WaitForBudget({ maxWait: '10s', tenant: ({ user }) => user.orgId })
 */
export function WaitForBudget<Body = RequestBody, User = RequestUser>(
  options: WaitOptions<Body, User>,
): ClassDecorator & MethodDecorator {
  return decorator((declarations) => void (declarations.waits ??= []).push(options));
}

const reservationParameter = createParamDecorator(
  (_data, context) => admittedCall(context)?.reservation,
);

/**
 * Gives a handler its `Reservation`, to settle, extend or cancel for itself.
 *
 * @example
 * async chat(\@Reserved() reservation: Reservation) { await reservation.settle(usedTokens); }
 */
export function Reserved(): ParameterDecorator {
  return (target, method, index) => {
    if (method === undefined) {
      throw new TypeError(
        `@Reserved() in the constructor of ${(target as Function).name}: put it on a handler`,
      );
    }
    declare(target, method, (declarations) => void (declarations.reserves = true));
    reservationParameter()(target, method, index);
    hideParameterType(target, method, index);
  };
}
