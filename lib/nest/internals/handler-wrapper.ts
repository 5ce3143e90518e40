import { AsyncLocalStorage } from 'node:async_hooks';
import { type NestInterceptor, Req } from '@nestjs/common';
import { Observable } from 'rxjs';
import { Anchor } from '../calls/anchor.js';
import { admittedCall, type Call } from '../calls/call.js';
import { ownerOf } from '../discovery/declarations.js';
import type { Handler } from '../discovery/handlers.js';
import { NEST, placeEnhancer } from './framework.js';

const IS_WRAPPER = 'nestjs-token-limiter:wrapper';

/** Where a route's wrapper gets its request. It lies past the parameters of any real handler. */
const REQUEST_INDEX = 24;

/** A call on its way from the last interceptor, through the pipes, to its handler. */
interface Handover {
  call: Call | undefined;
  /** Set if nobody waits for the result any more. */
  unsubscribe?: () => void;
}

const handovers = new AsyncLocalStorage<Handover>();
let openHandovers = 0;

/**
 * Wraps a handler's method, so that each call runs it. Only there can one see whether a
 * handler starts, and tell a promise, which runs on after a timeout, from an Observable, which stops.
 * Called by anybody but Nest, the wrapper only calls the method.
 */
export function wrapHandler({ type, method }: Handler): void {
  const owner = ownerOf(type, method) as Record<string, Function>;
  const original = owner[method];
  if (Reflect.hasOwnMetadata(IS_WRAPPER, original)) return;

  function wrapper(this: unknown, ...args: unknown[]): unknown {
    const call = args.length === REQUEST_INDEX + 1 ? takeRequest(args) : takeHandover(method);
    return call ? call.run(original, this, args) : original.apply(this, args);
  }
  for (const key of Reflect.getOwnMetadataKeys(original)) {
    Reflect.defineMetadata(key, Reflect.getOwnMetadata(key, original), wrapper);
  }
  Reflect.defineMetadata(IS_WRAPPER, true, wrapper);
  Object.defineProperties(wrapper, {
    name: { value: original.name },
    length: { value: original.length },
  });
  owner[method] = wrapper;
}

/**
 * Shows a wrapper which call it is running. A route gets its request as one more parameter. On other
 * transports the app's pipes would see such a parameter, so an interceptor hands the call over.
 */
export function bindWrapper({ type, method, callback, isOnlyRoute }: Handler): void {
  if (isOnlyRoute) Req()(type.prototype as object, method, REQUEST_INDEX);
  else placeEnhancer(NEST.interceptors, callback, handoverInterceptor, 'last');
}

function takeRequest(args: unknown[]): Call | undefined {
  const call = Anchor.valueAt<Call>(args.pop());
  let { length } = args;
  while (length > 0 && args[length - 1] === undefined) length--;
  args.length = length;
  return call;
}

function takeHandover(method: string): Call | undefined {
  const handover = openHandovers > 0 ? handovers.getStore() : undefined;
  const call = handover?.call;
  if (call?.plan.handler.method !== method) return undefined;
  endHandover(handover as Handover);
  return call;
}

/** Tracking async context slows every promise of the app, so it is on only during a handover. */
function endHandover(handover: Handover): void {
  handover.call = undefined;
  handover.unsubscribe?.();
  if (--openHandovers === 0) handovers.disable();
}

/** All apps in a process share a method's interceptors, so it has no state. */
const handoverInterceptor: NestInterceptor = {
  intercept(context, next) {
    const call = admittedCall(context);
    if (!call) return next.handle();
    return new Observable((subscriber) => {
      const handover: Handover = { call };
      const noteRejection = (error: unknown): void => {
        if (!handover.call) return;
        endHandover(handover);
        call.rejected(error);
      };
      openHandovers++;
      const subscription = handovers.run(handover, () =>
        next.handle().subscribe({
          next: (result) => subscriber.next(result),
          error: (error: unknown) => {
            noteRejection(error);
            subscriber.error(error);
          },
          complete: () => subscriber.complete(),
        }),
      );
      // While the pipes are at work it stays subscribed, or it would not learn that one has rejected.
      return () => {
        if (!handover.call) subscription.unsubscribe();
        else handover.unsubscribe = () => subscription.unsubscribe();
      };
    });
  },
};
