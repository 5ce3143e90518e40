import {
  type CanActivate,
  type ExecutionContext,
  Inject,
  Injectable,
  Optional,
} from '@nestjs/common';
import type { MaybePromise } from '../core/maybe-promise.js';
import { whileDeciding } from '../transports/rpc.js';
import { Call } from './calls/call.js';
import { isDecorated } from './discovery/declarations.js';
import { methodNameOf, type PlanRegistry } from './discovery/plan-registry.js';
import { unsupported } from './internals/framework.js';
import { noteGlobalReach } from './internals/hybrid-stand-in.js';

/**
 * The guards of one call share an execution context, so that carries the call between them. It is
 * `null` for a handler that has no limits, and undefined until the first guard has run.
 */
const CALL = Symbol('rate limited call');

type SharedContext = ExecutionContext & { [CALL]?: Call | null };

/** The app's first global guard. It starts each call that has limits. */
export class EarlyGuard implements CanActivate {
  constructor(private readonly plans: PlanRegistry) {}

  canActivate(context: ExecutionContext): MaybePromise<boolean> {
    if (context.getType() === 'rpc') noteGlobalReach(context);
    return this.begin(context);
  }

  /** Does nothing for a call that has begun already. */
  begin(context: SharedContext): MaybePromise<boolean> {
    if (context[CALL] !== undefined) return true;
    const plan = this.plans.find(context);
    const call = (context[CALL] = plan ? new Call(plan, context) : null);
    return call ? pass(call, false) : true;
  }
}

/** The last guard of a handler. All apps in a process share a method's guards, so it has no state. */
export const lateGuard: CanActivate = {
  canActivate(context: SharedContext) {
    const call = context[CALL];
    if (call) return pass(call, true);
    // An app without the module may share a handler that another app's `default` limits.
    if (call === null || !isDecorated(context.getClass(), methodNameOf(context.getHandler())))
      return true;
    throw unsupported('the request that its first guard saw');
  },
};

function pass(call: Call, isLate: boolean): MaybePromise<boolean> {
  const answer = call.pass(isLate);
  if (typeof answer === 'boolean' || call.plan.handler.transport !== 'rpc') return answer;
  return whileDeciding(call.context.getArgs(), answer);
}

/**
 * Enforces `@RateLimit`, `@TokenCost` and the module's `default` and `always`. The module binds it
 * by itself. Binding it again, with `APP_GUARD` or `@UseGuards`, never charges twice.
 */
@Injectable()
export class RateLimitGuard implements CanActivate {
  readonly #early: EarlyGuard | undefined;

  /**
   * @param early Absent without the module, so that a controller compiles in a unit test.
   * @internal
   */
  constructor(@Optional() @Inject(EarlyGuard) early?: EarlyGuard) {
    this.#early = early;
  }

  /** A refusal throws `RateLimitException`. It never returns `false`, which would be a 403. */
  canActivate(context: ExecutionContext): boolean | Promise<boolean> {
    if (this.#early) return this.#early.begin(context);
    // A global binding made with `new` has no module, and runs after the module's own.
    if ((context as SharedContext)[CALL] !== undefined) return true;
    const type = context.getClass();
    const method = methodNameOf(context.getHandler());
    if (!isDecorated(type, method)) return true;
    throw new Error(
      `${type.name}.${method} has a rate limit, but the app lacks RateLimitModule.forRoot(). Import it`,
    );
  }
}
