import type { CanActivate } from '@nestjs/common';
import { pass } from './pass.js';
import { shareWithHandler, visitAmongGuards } from './visits.js';

/** The last guard of a handler. All apps in a process share a method's guards, so it has no state. */
export const lateGuard: CanActivate = {
  canActivate(context) {
    const visit = visitAmongGuards(context);
    if (!visit?.plan.mayBeLate) return true;
    if (visit.plan.settles || visit.plan.mayWatch) shareWithHandler(context, visit);
    return pass(visit, 'afterGuards');
  },
};
