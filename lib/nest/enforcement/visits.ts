import type { ExecutionContext } from '@nestjs/common';
import { transportOf } from '../../transports/transports.js';
import type { Visit } from './visit.js';

const VISIT = Symbol('rate limit visit');

interface Carrier {
  [VISIT]?: Visit;
}

/** The guards of one call share an execution context, so that carries its visit between them. */
export function visitAmongGuards(context: ExecutionContext): Visit | undefined {
  return (context as Carrier)[VISIT];
}

export function shareAmongGuards(context: ExecutionContext, visit: Visit): void {
  (context as Carrier)[VISIT] = visit;
}

/** Interceptors and parameter decorators get another context, with the same arguments. */
export function admittedVisit(context: ExecutionContext): Visit | undefined {
  return (transportOf(context)?.anchorOf(context.getArgs()) as Carrier | undefined)?.[VISIT];
}

export function shareWithHandler(context: ExecutionContext, visit: Visit): void {
  const anchor = visit.plan.transport.anchorOf(context.getArgs());
  // Not enumerable, so that logging a request does not walk into the limiter.
  Object.defineProperty(anchor, VISIT, { value: visit, configurable: true });
}
