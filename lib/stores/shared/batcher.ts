import { setImmediate } from 'node:timers';
import type { Clock } from '../../core/clock.js';
import type { StoreObserver } from '../store.js';
import { type Call, Delivery, type Driver, type Verdict } from './driver.js';
import type { Doubt, Doubts } from './doubts.js';
import { Failure, type FailureKind } from './failure.js';
import { addNamesOf } from './key-name.js';

/** Is told what became of one call. */
export interface Recipient {
  answered(): void;
  failed(failure: Failure): void;
}

/** One of several partitions gets this share of the batches in flight, so it cannot hold up the rest. */
const PARTITION_SHARE = 1 / 16;

class Batch extends Delivery {
  readonly calls: Call[] = [];
  readonly recipients: Recipient[] = [];
  readonly openedAt = performance.now();
  claimCount = 0;
  /** Its keys, counted only once it has enough claims to have too many. */
  names: Set<string> | undefined;
  onEnd: (() => void)[] | undefined;

  constructor(
    readonly partition: string,
    now: number | undefined,
    readonly wakingTime: number,
    heard: () => void,
  ) {
    super(now, heard);
  }
}

export interface BatcherHooks {
  /** The time that a batch's patience is measured in. */
  wakingTime(): number;
  heard(this: void): void;
  failed(error: Error, call: Call): void;
  sawBadKey(error: Error): void;
  answered: StoreObserver['answered'];
}

/** Sends the calls of one turn of the event loop to one node together, in the order they came. */
export class Batcher {
  /** By partition, the batch that still takes calls. It does so in the queue too. */
  private readonly filling = new Map<string, Batch>();
  private readonly queued = new Set<Batch>();
  private readonly inFlight = new Set<Batch>();
  private readonly inFlightByPartition = new Map<string, number>();
  private isFlushDue = false;

  constructor(
    private readonly driver: Driver,
    private readonly clock: Clock | undefined,
    private readonly doubts: Doubts,
    private readonly hooks: BatcherHooks,
  ) {}

  /** The call that has waited longest. */
  get oldestCall(): Call | undefined {
    for (const batch of this.unanswered()) return batch.calls[0];
    return undefined;
  }

  add(partition: string, call: Call, recipient: Recipient): void {
    const now = this.clock?.();
    let batch = this.filling.get(partition);
    if (batch && batch.now !== now) this.dispatch(batch);
    if (!batch || batch.now !== now) {
      batch = new Batch(partition, now, this.hooks.wakingTime(), this.hooks.heard);
      this.filling.set(partition, batch);
    }
    batch.calls.push(call);
    batch.recipients.push(recipient);
    batch.claimCount += call.claims.length;
    // A full batch leaves at once, so the server works on it while the next one fills.
    if (this.isFull(batch, call)) this.dispatch(batch);
    else if (!this.isFlushDue) {
      this.isFlushDue = true;
      setImmediate(this.flush);
    }
  }

  /** Resolves once every call that is here now has been answered or has failed. */
  settled(): Promise<unknown> {
    const ends = [...new Set(this.unanswered())].map(
      (batch) => new Promise<void>((resolve) => (batch.onEnd ??= []).push(resolve)),
    );
    return Promise.all(ends);
  }

  /**
   * Gives up on every batch that was opened up to a waking time, and tells whether there was one.
   * One not sent yet never will be.
   */
  abandonUpTo(wakingTime: number, kind: FailureKind, error: Error): boolean {
    const late = [...new Set(this.unanswered())].filter((batch) => batch.wakingTime <= wakingTime);
    for (const batch of late) {
      batch.abandon();
      this.land(batch);
      this.queued.delete(batch);
      this.seal(batch);
    }
    for (const batch of late) this.fail(batch, kind, error);
    this.sendQueued();
    return late.length > 0;
  }

  private fail(batch: Batch, kind: FailureKind, error: Error): void {
    const { inquiry, mayHaveApplied } = batch;
    const doubt: Doubt | undefined = inquiry && { inquiry, listeners: [] };
    batch.recipients.forEach((recipient, index) => {
      const follow = (listener: (verdict: Verdict<Call>) => void): void => {
        if (!doubt) return listener('unknown');
        this.doubts.follow(doubt, (all) => listener(typeof all === 'string' ? all : all[index]));
      };
      recipient.failed(new Failure(kind, error, mayHaveApplied ? follow : undefined));
    });
    batch.onEnd?.forEach((notify) => notify());
  }

  private *unanswered(): Generator<Batch, void> {
    yield* this.inFlight;
    yield* this.queued;
    yield* this.filling.values();
  }

  private readonly flush = (): void => {
    this.isFlushDue = false;
    for (const batch of this.filling.values()) this.queued.add(batch);
    this.sendQueued();
  };

  /** A batch that would only queue grows on, since fewer and larger ones clear a backlog sooner. */
  private isFull(batch: Batch, latest: Call): boolean {
    const { usualBatchKeys, maxBatchKeys, maxBatchClaims } = this.driver;
    if (batch.claimCount >= maxBatchClaims) return true;
    if (batch.claimCount < usualBatchKeys) return false;
    const names = (batch.names ??= new Set());
    for (const call of names.size === 0 ? batch.calls : [latest]) addNamesOf(call, names);
    return names.size >= (this.hasRoomFor(batch) ? usualBatchKeys : maxBatchKeys);
  }

  private hasRoomFor({ partition }: Batch): boolean {
    const most = this.driver.maxBatchesInFlight;
    if (this.inFlight.size >= most) return false;
    return (this.inFlightByPartition.get(partition) ?? 0) < Math.max(most * PARTITION_SHARE, 2);
  }

  private seal(batch: Batch): void {
    if (this.filling.get(batch.partition) === batch) this.filling.delete(batch.partition);
  }

  private dispatch(batch: Batch): void {
    this.seal(batch);
    this.queued.add(batch);
    this.sendQueued();
  }

  private sendQueued(): void {
    for (const batch of this.queued) {
      if (this.inFlight.size >= this.driver.maxBatchesInFlight) return;
      if (!this.hasRoomFor(batch)) continue;
      this.seal(batch);
      this.queued.delete(batch);
      this.inFlight.add(batch);
      this.countInFlight(batch, 1);
      this.driver.send(batch.calls, batch).then(
        () => this.deliver(batch),
        (error: Error) => batch.isAbandoned || this.hooks.failed(error, batch.calls[0]),
      );
    }
  }

  /** Returns false if the batch was not in flight. */
  private land(batch: Batch): boolean {
    if (!this.inFlight.delete(batch)) return false;
    this.countInFlight(batch, -1);
    return true;
  }

  /** The partition without a name is the whole server, so it has nobody to leave room for. */
  private countInFlight({ partition }: Batch, change: number): void {
    if (partition === '') return;
    this.inFlightByPartition.set(
      partition,
      (this.inFlightByPartition.get(partition) ?? 0) + change,
    );
  }

  private deliver(batch: Batch): void {
    this.hooks.heard();
    if (!this.land(batch)) return;
    this.sendQueued();
    const { calls, recipients } = batch;
    for (let index = 0; index < calls.length; index++) {
      const { fault } = calls[index];
      if (fault) {
        this.hooks.sawBadKey(fault);
        recipients[index].failed(new Failure('bad-key', fault));
      } else recipients[index].answered();
    }
    batch.onEnd?.forEach((notify) => notify());
    // The tables that a `Set` has outgrown keep the batch alive until a full garbage collection.
    calls.length = recipients.length = 0;
    this.hooks.answered?.((performance.now() - batch.openedAt) / 1000);
  }
}
