import { type NestInterceptor, RequestTimeoutException } from '@nestjs/common';
import type { Handler } from '../discovery/handlers.js';
import { metadataOf, NEST } from '../discovery/nest-metadata.js';
import { ResultWatch } from './result-watch.js';
import { Settlement } from './settlement.js';
import { admittedVisit } from './visits.js';

const promised = new WeakMap<Handler, boolean>();

/** An `@Sse` handler may be async too, but what it promises is a stream that can stay quiet. */
function givesPromise(handler: Handler): boolean {
  let answer = promised.get(handler);
  if (answer === undefined) {
    const { type, method, callback } = handler;
    const declared: unknown = Reflect.getMetadata('design:returntype', type.prototype, method);
    const isAsync = declared === Promise || callback.constructor.name === 'AsyncFunction';
    promised.set(handler, (answer = isAsync && !metadataOf(NEST.sse, callback)));
  }
  return answer;
}

/**
 * The innermost interceptor of the handlers whose result or end matters, so it sees what the
 * handler itself gave. Like the late guard it has no state.
 */
export const watchInterceptor: NestInterceptor = {
  intercept(context, next) {
    const visit = admittedVisit(context);
    if (!visit) return next.handle();
    const { plan, reservation, bill } = visit;
    const actual = plan.cost?.actual;
    if (!actual && !bill.lifecycle) return next.handle();

    const lifecycle = bill.follow();
    // Its slot has been freed, so running it now would get round a concurrency limit.
    if (lifecycle.wasGivenUp) throw new RequestTimeoutException('The client has gone');
    const settlement =
      actual &&
      reservation &&
      new Settlement(actual, visit.request(), reservation, plan.handler.label);
    return new ResultWatch(lifecycle, settlement, givesPromise(plan.handler)).follow(next.handle());
  },
};
