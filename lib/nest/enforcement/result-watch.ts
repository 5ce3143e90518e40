import { Observable, type Subscription } from 'rxjs';
import { inBackground } from '../../core/background.js';
import type { Outcome } from '../../limiter/holdings.js';
import { GRACE_MS, type Lifecycle } from './lifecycle.js';
import { openCallsOf } from './open-calls.js';
import type { Settlement } from './settlement.js';
import { isAsyncIterable, WatchedIterable } from './watched-iterable.js';

/** Follows what a handler gives, whether a value, an Observable or an async iterable, to its end. */
export class ResultWatch {
  private isIterable = false;

  constructor(
    private readonly lifecycle: Lifecycle,
    private readonly settlement: Settlement | undefined,
    private readonly handler: Function,
  ) {}

  follow(results: Observable<unknown>): Observable<unknown> {
    return new Observable((subscriber) => {
      let hasEnded = false;
      let hasAnswered = false;
      let subscription: Subscription | undefined;
      const end = (outcome: Outcome): void => {
        if (hasEnded) return;
        hasEnded = true;
        if (!this.isIterable) this.settlement?.close(outcome === 'success');
        this.lifecycle.stop(outcome);
      };
      const leave = (): void => {
        subscription?.unsubscribe();
        end('unknown');
      };

      this.lifecycle.start();
      subscription = results.subscribe({
        next: (result) => {
          const isOrphan = subscriber.closed && !hasAnswered;
          hasAnswered = true;
          subscriber.next(this.see(result));
          // If this was the promise's value, its completion follows before the microtask.
          if (isOrphan) queueMicrotask(leave);
        },
        error: (error: unknown) => {
          end('failure');
          subscriber.error(error);
        },
        complete: () => {
          end('success');
          subscriber.complete();
        },
      });
      return () => {
        // Neither a timeout nor a client that leaves may free the slot of a promise that runs on.
        const calls = hasAnswered || hasEnded ? undefined : openCallsOf(this.handler);
        if (calls) void calls.then(() => setImmediate(leave));
        else leave();
      };
    });
  }

  private see(result: unknown): unknown {
    const { lifecycle, settlement } = this;
    // Over HTTP the response shows when a stream has ended, so only `actual` needs its items.
    if (!isAsyncIterable(result) || (lifecycle.hasResponse && !settlement)) {
      settlement?.see(result);
      return result;
    }
    this.isIterable = true;
    const stream = new WatchedIterable(result, {
      see: (item) => settlement?.see(item),
      end: (outcome) => {
        settlement?.close(outcome === 'success');
        if (!lifecycle.hasResponse) lifecycle.stop(outcome);
      },
    });
    if (lifecycle.hasResponseEnded) stream.cut();
    else if (lifecycle.hasResponse) lifecycle.onResponseEnd = () => stream.cut();
    else {
      lifecycle.start();
      inBackground(GRACE_MS, () => stream.hasStarted || stream.cut());
    }
    return stream.asResult();
  }
}
