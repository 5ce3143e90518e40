import {
  type CanActivate,
  type ExecutionContext,
  Inject,
  Injectable,
  Optional,
} from '@nestjs/common';
import { isDecorated } from './discovery/declarations.js';
import { methodNameOf } from './discovery/plan-registry.js';
import { CALL, EarlyGuard, type SharedContext } from './guards.js';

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
