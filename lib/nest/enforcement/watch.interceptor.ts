import type { NestInterceptor } from '@nestjs/common';
import { andThen } from '../../core/maybe-promise.js';
import { ResultWatch } from './result-watch.js';
import { Settlement } from './settlement.js';
import { admittedVisit } from './visits.js';

/**
 * The innermost interceptor of the handlers whose result or end matters, so it sees what the
 * handler itself gave. Like the late guard it has no state.
 */
export const watchInterceptor: NestInterceptor = {
  intercept(context, next) {
    const visit = admittedVisit(context);
    if (!visit) return next.handle();
    const { plan, reservation, bill } = visit;
    const { label, callback } = plan.handler;
    const actual = plan.cost?.actual;
    if (!actual && !bill.lifecycle) return next.handle();

    const lifecycle = bill.follow();
    const settlement =
      actual && reservation && new Settlement(actual, visit.request(), reservation, label);
    return andThen(lifecycle.hasLapsed ? bill.retakeSlots() : undefined, (refusal) => {
      if (refusal) throw refusal;
      return new ResultWatch(lifecycle, settlement, callback).follow(next.handle());
    });
  },
};
