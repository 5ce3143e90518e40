import { setImmediate } from 'node:timers';
import { detached, inBackground } from '../../core/background.js';
import { steadyClock } from '../../core/clock.js';
import { logger, LogThrottle } from '../../log.js';
import { type Budget, Claim, GLOBAL_KEY } from '../claim.js';
import type { StoreSettings } from '../store.js';
import { Batcher, type Recipient } from './batcher.js';
import { Deadline } from './deadline.js';
import { Doubts } from './doubts.js';
import { Call, type Driver, PATIENCE } from './driver.js';
import { Failure, reasonOf } from './failure.js';
import type { KeyNames } from './key-name.js';

/**
 * Silence is counted in timer ticks and not read off a clock. A stall of our own event loop is
 * then one late tick, and not an outage.
 */
const TICKS_PER_TIMEOUT = 10;

const LONGEST_PROBE_PAUSE_MS = 500;

const OVERDUE = new Error(`no answer within ${PATIENCE} times storeTimeout`);

/** One server of a shared store: whether it is up, how long calls may wait, and its recovery. */
export class ServerNode {
  /** Why the node is down. Absent while it is up. */
  outage: Failure | undefined;
  /** When the outage began, by `steadyClock`. */
  downSince = 0;

  readonly doubts: Doubts;
  private readonly batcher: Batcher;
  private readonly wakingTime: () => number;
  private readonly throttle = new LogThrottle();
  private watchdog: NodeJS.Timeout | undefined;
  private silentTicks = 0;
  /** A caller's key that failed here. It takes a probe to that partition wherever it has moved. */
  private probeKey = GLOBAL_KEY;
  private probeCount = 0;
  private probing: Promise<void> | undefined;
  private nextProbe: NodeJS.Timeout | undefined;
  private isClosed = false;

  constructor(
    private readonly name: string,
    private readonly driver: Driver,
    private readonly names: KeyNames,
    private readonly settings: StoreSettings,
    private readonly onRecovery: () => void,
  ) {
    this.wakingTime = wakingClock(settings.timeoutMs);
    this.doubts = new Doubts(() => !this.outage, settings.timeoutMs);
    this.batcher = new Batcher(driver, settings.clock, this.doubts, {
      wakingTime: this.wakingTime,
      heard: () => (this.silentTicks = 0),
      failed: (error, call) => this.fail(error, call),
      sawBadKey: (error) => this.logBadKey(error),
      answered: settings.observer.answered,
    });
  }

  /** The call fails if the node goes down, or has kept it waiting for too long. */
  send(partition: string, call: Call, recipient: Recipient): void {
    this.batcher.add(partition, call, recipient);
    this.watchdog ??= detached(() =>
      // Judging after the poll phase lets replies that have already arrived count first.
      setInterval(() => setImmediate(this.tick), this.settings.timeoutMs / TICKS_PER_TIMEOUT),
    );
    // A probe must not keep the process alive, but a caller must get an answer.
    if (!this.outage) this.watchdog.ref();
    else this.watchdog.unref();
  }

  /** Resolves once the calls that are under way have ended, however they end. */
  async settled(): Promise<void> {
    if (!this.outage) await this.batcher.settled();
    if (!this.outage && !this.doubts.isEmpty) await this.doubts.askAll();
  }

  /** Finds out now whether the node is up, with as much patience as for any call. */
  probe(): Promise<void> {
    if (this.isClosed) return Promise.resolve();
    clearTimeout(this.nextProbe);
    return (this.probing ??= this.sendProbe().then(async (isAnswered) => {
      if (isAnswered && !this.doubts.isEmpty) await this.resolveDoubts();
      this.probing = undefined;
      if (!this.outage || this.isClosed) return;
      if (isAnswered) this.recover();
      else this.stayDown(this.outage.cause);
    }));
  }

  close(): void {
    this.isClosed = true;
    clearTimeout(this.nextProbe);
    if (this.outage) this.batcher.abandonUpTo(Infinity, 'away', this.outage.cause);
    this.doubts.close();
  }

  private readonly tick = (): void => {
    const { timeoutMs } = this.settings;
    const call = this.batcher.oldestCall;
    if (!call) {
      clearInterval(this.watchdog);
      this.watchdog = undefined;
      this.silentTicks = 0;
    } else if (++this.silentTicks > TICKS_PER_TIMEOUT) {
      this.fail(silenceOf(this.driver, timeoutMs), call);
    } else {
      const longestWait = timeoutMs * (PATIENCE - 2 / TICKS_PER_TIMEOUT);
      const gaveUp = this.batcher.abandonUpTo(this.wakingTime() - longestWait, 'slow', OVERDUE);
      if (gaveUp && !this.outage) this.logOverdueCalls();
    }
  };

  private fail(error: Error, call: Call): void {
    const wasUp = !this.outage;
    this.outage = new Failure('away', error);
    this.silentTicks = 0;
    if (wasUp) {
      this.probeKey = call.claims[0].key;
      this.downSince = steadyClock();
      this.throttle.restart('down');
      if (!this.isClosed) this.settings.observer.wentDown(this.name, error);
      this.probeSoon();
    }
    this.batcher.abandonUpTo(Infinity, 'away', error);
  }

  /**
   * The probe writes, since a server that is full or read-only still answers reads. Each has a key
   * of its own, so that none waits for one that is stuck.
   */
  private sendProbe(): Promise<boolean> {
    const id = `probe ${this.probeCount++}`;
    const budget: Budget = { id, algorithm: 'fixed-window', windowMs: 1, holdsSlots: false };
    const claim = new Claim({ dryRun: false, onStoreError: 'deny' }, budget, this.probeKey, 1);
    const name = this.names.nameOf(claim);
    return new Promise((resolve) =>
      this.send(this.driver.partitionOf(name), new Call('settle', [claim], [name]), {
        answered: () => resolve(true),
        failed: ({ kind }) => resolve(kind === 'bad-key'),
      }),
    );
  }

  /** What comes of them then goes ahead of new calls. One that hangs does not prolong the outage. */
  private resolveDoubts(): Promise<unknown> {
    return Deadline.run(this.settings.timeoutMs, (deadline) => deadline.race(this.doubts.askAll()));
  }

  private probeSoon(): void {
    const pauseMs = Math.min(this.settings.timeoutMs, LONGEST_PROBE_PAUSE_MS);
    clearTimeout(this.nextProbe);
    this.nextProbe = inBackground(pauseMs, () => void this.probe());
  }

  private recover(): void {
    this.outage = undefined;
    this.onRecovery();
    void this.doubts.askAll();
    this.settings.observer.cameUp(this.name);
  }

  private stayDown(error: Error): void {
    this.probeSoon();
    if (!this.throttle.allows('down')) return;
    const minutes = Math.round((steadyClock() - this.downSince) / 60_000);
    logger.error(
      `${this.name} is still down after ${minutes} min (${JSON.stringify(reasonOf(error))}).`,
    );
  }

  private logOverdueCalls(): void {
    if (!this.throttle.allows('slow')) return;
    logger.warn(
      `${this.name} is up, but kept calls waiting for ${PATIENCE} times storeTimeout. They get a ` +
        "503 unless onStoreError is 'allow'. Look for a lock or an overload, or raise storeTimeout.",
    );
  }

  private logBadKey(error: Error): void {
    if (!this.throttle.allows('bad key')) return;
    logger.error(
      `${this.name} cannot read a key (${JSON.stringify(reasonOf(error))}). Its caller gets a 503 unless ` +
        "onStoreError is 'allow'. reset() clears the key.",
    );
  }
}

/** The error for a server that has said nothing, with what the driver knows of the cause. */
export function silenceOf(driver: Driver, waitedMs: number): Error {
  return new Error([`no answer for ${waitedMs} ms`, ...driver.obstacles()].join(': '));
}

/**
 * Makes a clock that leaves out stalls of our own event loop: however long it went unread, that
 * counts as `longestStepMs` at most. Whoever relies on it reads it more often than that.
 */
function wakingClock(longestStepMs: number): () => number {
  let time = 0;
  let lastRead = performance.now();
  return () => {
    const now = performance.now();
    time += Math.min(now - lastRead, longestStepMs);
    lastRead = now;
    return time;
  };
}
