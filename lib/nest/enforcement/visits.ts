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

/** A base class whose constructor gives back an object lets a subclass put its fields on that. */
// oxlint-disable-next-line typescript/no-extraneous-class
class Adopter {
  constructor(target: object) {
    return target;
  }
}

/**
 * A private field on a call's anchor. Logging a request does not walk into it, and it is several
 * times cheaper to add than a property that is not enumerable.
 */
class Anchor extends Adopter {
  #visit: Visit | undefined;

  static visitOf(anchor: object | undefined): Visit | undefined {
    return anchor && #visit in anchor ? anchor.#visit : undefined;
  }

  static attach(anchor: object, visit: Visit): void {
    (#visit in anchor ? anchor : new Anchor(anchor)).#visit = visit;
  }
}

/** Interceptors and parameter decorators get another context, with the same arguments. */
export function admittedVisit(context: ExecutionContext): Visit | undefined {
  return Anchor.visitOf(transportOf(context)?.anchorOf(context.getArgs()));
}

export function shareWithHandler(context: ExecutionContext, visit: Visit): void {
  Anchor.attach(visit.plan.transport.anchorOf(context.getArgs()), visit);
}
