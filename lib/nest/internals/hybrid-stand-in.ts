import { type CanActivate, Catch, type ExecutionContext, type Type } from '@nestjs/common';
import { isOwnException } from '../../transports/error-payload.js';
import { handlersOfEvent } from '../../transports/events.js';
import { methodNameOf } from '../discovery/plan-registry.js';
import { lastingNameOf, metadataOf, NEST } from './framework.js';
import { RateLimitFilter } from '../rate-limit.filter.js';

const PASSED_GLOBAL_GUARDS = Symbol('passed global guards');

type Marked = ExecutionContext & { [PASSED_GLOBAL_GUARDS]?: true };

/** Called by the global guard. Global filters reach a message exactly when global guards do. */
export function noteGlobalReach(context: Marked): void {
  context[PASSED_GLOBAL_GUARDS] = true;
  nameHandler(context);
}

/** A filter is not told which handler it serves, and the log of a refused event names that. */
function nameHandler(context: ExecutionContext): void {
  handlersOfEvent(context.getArgByIndex(1))?.add(
    `${lastingNameOf(context.getClass())}.${methodNameOf(context.getHandler())}`,
  );
}

/**
 * Stands in for the global filter on one controller's message handlers. A hybrid app's microservice
 * lacks that filter unless it has `inheritAppConfig`, which only a message can show. So this is
 * also a guard, and its filter stays out of the way of the app's own until a message has shown it.
 */
export class HybridStandIn implements CanActivate {
  readonly filter: RateLimitFilter;
  private isNeeded = false;

  constructor(controller: Function) {
    const takes = (error: unknown): boolean =>
      this.isNeeded && isOwnException(error) && !hasFilterFor(error, controller);

    // Nest picks a filter by `instanceof`, and gives it no other way to decline.
    @Catch({ [Symbol.hasInstance]: takes } as unknown as Type)
    class StandInFilter extends RateLimitFilter {}
    this.filter = new StandInFilter(undefined);
  }

  /** Forgets an earlier app in this process, which may have needed it. */
  serveNewApp(): void {
    this.isNeeded = false;
  }

  canActivate(context: Marked): boolean {
    if (context.getType() !== 'rpc' || context[PASSED_GLOBAL_GUARDS]) return true;
    this.isNeeded = true;
    nameHandler(context);
    return true;
  }
}

/** A method's filters outrank its class's, so the stand-in has to yield to those itself. */
function hasFilterFor(error: unknown, controller: Function): boolean {
  return (metadataOf<object[]>(NEST.filters, controller) ?? []).some((filter) => {
    const type = typeof filter === 'function' ? filter : filter.constructor;
    const caught = metadataOf<Function[]>(NEST.caughtExceptions, type) ?? [];
    return caught.length === 0 || caught.some((each) => error instanceof each);
  });
}
