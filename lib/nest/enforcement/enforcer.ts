import type { CanActivate, ExecutionContext } from '@nestjs/common';
import type { MaybePromise } from '../../core/maybe-promise.js';
import type { PlanRegistry } from '../discovery/plan-registry.js';
import type { Runtime } from '../runtime.js';
import { noteGlobalReach } from './hybrid-stand-in.js';
import { pass } from './pass.js';
import { Visit } from './visit.js';
import { shareAmongGuards, visitAmongGuards } from './visits.js';

/** Starts each request's visit. It is the app's first global guard. */
export class Enforcer implements CanActivate {
  constructor(
    private readonly plans: PlanRegistry,
    private readonly runtime: Runtime,
  ) {}

  canActivate(context: ExecutionContext): MaybePromise<boolean> {
    noteGlobalReach(context);
    return this.begin(context);
  }

  /** Does nothing for a request that has begun its visit already. */
  begin(context: ExecutionContext): MaybePromise<boolean> {
    const plan = visitAmongGuards(context) ? undefined : this.plans.find(context);
    if (!plan) return true;
    const visit = new Visit(plan, this.runtime, context);
    shareAmongGuards(context, visit);
    return pass(visit, 'beforeGuards');
  }
}
