import { adopt } from '../../core/maybe-promise.js';
import { ownerOf } from '../discovery/declarations.js';
import type { Handler } from '../discovery/handlers.js';

const OPEN_CALLS = 'nestjs-token-limiter:open-calls';

/**
 * Has a handler keep the promises that it has given and that are still pending.
 *
 * An interceptor cannot see whether a handler gave a promise or an Observable. That matters when
 * the result is unsubscribed from, as by a timeout: an Observable stops, but a promise runs on.
 */
export function trackOpenCalls({ type, method }: Handler): void {
  const owner = ownerOf(type, method) as Record<string, Function>;
  const original = owner[method];
  if (Reflect.hasOwnMetadata(OPEN_CALLS, original)) return;

  const open = new Set<Promise<void>>();
  function tracked(this: unknown, ...args: unknown[]): unknown {
    // A thenable such as an ORM's query would run once for each `then`.
    const result = adopt(original.apply(this, args));
    if (!(result instanceof Promise)) return result;
    const close = (): void => void open.delete(closed);
    const closed: Promise<void> = result.then(close, close);
    open.add(closed);
    return result;
  }
  for (const key of Reflect.getOwnMetadataKeys(original)) {
    Reflect.defineMetadata(key, Reflect.getOwnMetadata(key, original), tracked);
  }
  Reflect.defineMetadata(OPEN_CALLS, open, tracked);
  Object.defineProperties(tracked, {
    name: { value: original.name },
    length: { value: original.length },
  });
  owner[method] = tracked;
}

/** Waits for the promises of a handler that are pending now. Gives nothing if there are none. */
export function openCallsOf(callback: Function): Promise<unknown> | undefined {
  const open = Reflect.getMetadata(OPEN_CALLS, callback) as Set<Promise<void>> | undefined;
  return open?.size ? Promise.all(open) : undefined;
}
