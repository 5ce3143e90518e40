import { setImmediate } from 'node:timers';
import type { Clock } from '../../core/clock.js';
import type { StoreObserver, Verdict } from '../store.js';
import type { Call, Delivery, Driver } from './driver.js';

export interface Waiter {
  resolve(verdicts: Verdict[]): void;
  reject(error: Error): void;
}

class Batch implements Delivery {
  readonly calls: Call[] = [];
  readonly waiters: Waiter[] = [];
  readonly openedAt = performance.now();
  claimCount = 0;
  isAbandoned = false;
  onAbandon: (() => void) | undefined;

  constructor(
    readonly now: number | undefined,
    readonly heard: () => void,
  ) {}
}

export interface BatcherHooks {
  heard(this: void): void;
  failed(error: Error, call: Call): void;
  answered: StoreObserver['answered'];
}

/** Sends the calls of one turn of the event loop to one node together, in the order they came. */
export class Batcher {
  /** By partition, the batch that still takes calls. */
  private readonly filling = new Map<string, Batch>();
  private readonly queued = new Set<Batch>();
  private readonly inFlight = new Set<Batch>();
  private isFlushDue = false;

  constructor(
    private readonly driver: Driver,
    private readonly clock: Clock | undefined,
    private readonly hooks: BatcherHooks,
  ) {}

  /** The call that has waited longest. */
  get oldestCall(): Call | undefined {
    for (const batch of this.unanswered()) return batch.calls[0];
    return undefined;
  }

  add(partition: string, call: Call, waiter: Waiter): void {
    const now = this.clock?.();
    let batch = this.filling.get(partition);
    if (batch && batch.now !== now) this.dispatch(partition, batch);
    if (!batch || batch.now !== now) {
      this.filling.set(partition, (batch = new Batch(now, this.hooks.heard)));
    }
    batch.calls.push(call);
    batch.waiters.push(waiter);
    batch.claimCount += call.claims.length;
    // A full batch leaves at once, so the server works on it while the next one fills.
    if (batch.claimCount >= this.driver.maxBatchClaims) this.dispatch(partition, batch);
    else if (!this.isFlushDue) {
      this.isFlushDue = true;
      setImmediate(this.flush);
    }
  }

  /** Gives up on every batch that was opened up to `time`. One not sent yet never will be. */
  abandonUpTo(time: number, error: Error): void {
    for (const batch of this.unanswered()) {
      if (batch.openedAt > time) continue;
      batch.isAbandoned = true;
      batch.onAbandon?.();
      this.inFlight.delete(batch);
      this.queued.delete(batch);
      for (const waiter of batch.waiters) waiter.reject(error);
    }
    for (const [partition, batch] of this.filling) {
      if (batch.isAbandoned) this.filling.delete(partition);
    }
    this.sendQueued();
  }

  private *unanswered(): Generator<Batch, void> {
    yield* this.inFlight;
    yield* this.queued;
    yield* this.filling.values();
  }

  private readonly flush = (): void => {
    this.isFlushDue = false;
    for (const [partition, batch] of this.filling) this.dispatch(partition, batch);
  };

  private dispatch(partition: string, batch: Batch): void {
    this.filling.delete(partition);
    this.queued.add(batch);
    this.sendQueued();
  }

  private sendQueued(): void {
    for (const batch of this.queued) {
      if (this.inFlight.size >= this.driver.maxBatchesInFlight) return;
      this.queued.delete(batch);
      this.inFlight.add(batch);
      this.driver.send(batch.calls, batch).then(
        (answers) => this.deliver(batch, answers),
        (error: Error) => batch.isAbandoned || this.hooks.failed(error, batch.calls[0]),
      );
    }
  }

  private deliver(batch: Batch, answers: Verdict[][]): void {
    this.hooks.heard();
    if (!this.inFlight.delete(batch)) return;
    this.sendQueued();
    batch.waiters.forEach((waiter, index) => waiter.resolve(answers[index]));
    this.hooks.answered?.((performance.now() - batch.openedAt) / 1000);
  }
}
