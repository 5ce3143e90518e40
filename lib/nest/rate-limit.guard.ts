import {
  type CanActivate,
  type ExecutionContext,
  Inject,
  Injectable,
  Optional,
} from '@nestjs/common';
import { asksForLimits, classDeclarations, methodDeclarations } from './discovery/declarations.js';
import { methodNameOf } from './discovery/plan-registry.js';
import { Enforcer } from './enforcement/enforcer.js';
import { visitAmongGuards } from './enforcement/visits.js';

/**
 * Enforces `@RateLimit`, `@TokenCost` and the module's `default` and `always`. The module binds it
 * by itself. Binding it again, with `APP_GUARD` or `@UseGuards`, never charges twice.
 */
@Injectable()
export class RateLimitGuard implements CanActivate {
  readonly #enforcer: Enforcer | undefined;

  /**
   * @param enforcer Absent without the module, so that a controller compiles in a unit test.
   * @internal
   */
  constructor(@Optional() @Inject(Enforcer) enforcer?: Enforcer) {
    this.#enforcer = enforcer;
  }

  /** A refusal throws `RateLimitException`. It never gives `false`, which would be a 403. */
  canActivate(context: ExecutionContext): boolean | Promise<boolean> {
    if (this.#enforcer) return this.#enforcer.begin(context);
    // A global binding made with `new` has no enforcer, and runs after the module's own.
    if (visitAmongGuards(context)) return true;
    const type = context.getClass();
    const method = methodNameOf(context.getHandler());
    const nearest = [methodDeclarations(type, method), ...classDeclarations(type)].find(Boolean);
    if (!asksForLimits(nearest)) return true;
    throw new Error(
      `${type.name}.${method} has a rate limit, but the app lacks RateLimitModule.forRoot(). Import it`,
    );
  }
}
