import { Observable, type Subscriber, Subscription } from 'rxjs';
import { andThen } from '../../core/maybe-promise.js';
import type { Ending, Gauge, Pump } from './gauge.js';

/** Items that come while the gauge holds one back are queued. */
export class ObservablePump implements Pump {
  readonly stream = new Observable((subscriber) => this.subscribe(subscriber));

  private readonly upstream = new Subscription();
  private subscriber: Subscriber<unknown> | undefined;
  private readonly queue: unknown[] = [];
  /** How much of the queue the gauge has seen. */
  private gauged = 0;
  private isDraining = false;
  /** How the source has ended, while that waits behind the queue. */
  private sourceEnd: [Ending['how'], unknown?] | undefined;
  private hasEnded = false;

  constructor(
    private readonly source: Observable<unknown>,
    private readonly gauge: Gauge,
  ) {
    if (gauge.signal?.aborted) this.abort();
    else gauge.signal?.addEventListener('abort', this.abort);
  }

  get hasStarted(): boolean {
    return this.subscriber !== undefined;
  }

  /** Nest does not subscribe if the client has left, or an interceptor has answered meanwhile. */
  leave(): void {
    if (!this.hasStarted) this.end('left');
  }

  private subscribe(subscriber: Subscriber<unknown>): Subscription | void {
    const { source, gauge, upstream } = this;
    if (this.hasStarted && gauge.signal)
      throw new Error('A metered stream pays for one subscription only');
    if (this.hasEnded && gauge.signal) return subscriber.complete();
    if (this.hasStarted || this.hasEnded) return source.subscribe(subscriber);
    this.subscriber = subscriber;
    if (!gauge.signal) subscriber.add(upstream);
    subscriber.add(this.abort);
    const endWith = (...end: [Ending['how'], unknown?]): void => {
      this.sourceEnd = end;
      this.drain();
    };
    upstream.add(
      source.subscribe({
        next: (item) => this.hasEnded || (this.queue.push(item) && this.drain()),
        error: (error: unknown) => endWith('failed', error),
        complete: () => endWith('complete'),
      }),
    );
  }

  private drain(): void {
    const { queue } = this;
    if (this.isDraining) return;
    this.isDraining = true;
    while (this.gauged < queue.length) {
      const item = queue[this.gauged++];
      try {
        const room = this.gauge.item(item);
        if (room) return void room.then(() => this.resume(item), this.cut);
      } catch (error) {
        return this.cut(error);
      }
      this.subscriber?.next(item);
    }
    queue.length = this.gauged = 0;
    this.isDraining = false;
    if (this.sourceEnd) this.end(...this.sourceEnd);
  }

  private resume(item: unknown): void {
    if (this.hasEnded) return;
    this.subscriber?.next(item);
    this.isDraining = false;
    this.drain();
  }

  private readonly cut = (error: unknown): void => this.end('cut', error);

  private readonly abort = (): void => this.end('left');

  private end(how: Ending['how'], error?: unknown): void {
    const { gauge, queue, subscriber } = this;
    if (this.hasEnded) return;
    this.hasEnded = true;
    gauge.signal?.removeEventListener('abort', this.abort);
    void andThen(
      gauge.end({ how, error, isReading: true, unread: queue.splice(this.gauged) }),
      () => (how === 'failed' || how === 'cut' ? subscriber?.error(error) : subscriber?.complete()),
    );
    this.upstream.unsubscribe();
  }
}
