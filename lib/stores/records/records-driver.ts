import { detached } from '../../core/background.js';
import { Deadline } from '../shared/deadline.js';
import {
  type Call,
  type Delivery,
  type Driver,
  SetupError,
  type Verdict,
} from '../shared/driver.js';
import { Lanes } from '../shared/lanes.js';
import { SharedStore } from '../shared/shared-store.js';
import type { Store, StoreSettings } from '../store.js';
import type { RecordWrite } from './backend.js';
import { BatchDecider } from './batch-decider.js';
import type { Database } from './database.js';
import { PageHints } from './page-hints.js';
import { RecordLane } from './record-lane.js';
import { RecordSweeper } from './record-sweeper.js';
import { Turn } from './turn.js';
import { type WritePlan, Updater } from './updater.js';

/** How often in one `storeTimeout` a server that keeps a batch waiting is asked if it is there. */
const PINGS_PER_TIMEOUT = 4;

interface SentBatch {
  names: ReadonlySet<string>;
  /** Resolves when it is written, has failed, or is abandoned. */
  over: Promise<void>;
}

/** Runs each batch as one update of a database's records, and tries again if it loses a race. */
class RecordsDriver implements Driver {
  /** A server can work on one small batch while this process decides another. */
  readonly usualBatchKeys: number;
  /** A transaction may hold a lock for each key, and a server has room for some thousands. */
  readonly maxBatchKeys = 256;
  /** Transactions on one key take turns, so only larger ones keep up with a flood on it. */
  readonly maxBatchClaims = 2048;
  /** Batches on a busy key go one after another, so each one more would add a turn to every wait. */
  readonly maxBatchesInFlight = 2;

  private readonly unfinished = new Set<SentBatch>();
  /** The keys of the last few batches. One that comes again so soon is busy. */
  private readonly recentNames: ReadonlySet<string>[] = [];
  private readonly running = new Set<Updater>();
  /** The delivery on whose behalf a ping is under way. */
  private pinger: Updater | undefined;
  private isSetUp = false;
  private readonly lanes = new Lanes();
  private readonly hints = new PageHints();
  private readonly sweeper: RecordSweeper;

  constructor(
    private readonly database: Database,
    private readonly timeoutMs: number,
  ) {
    this.usualBatchKeys = database.isEmbedded ? this.maxBatchKeys : 32;
    this.sweeper = new RecordSweeper(database);
  }

  fullName(name: string): string {
    return name;
  }

  partitionOf(): string {
    return '';
  }

  nodeOf(): string {
    return this.database.name;
  }

  /** Batches use different connections, so one waits for the earlier ones that share a key. */
  async send(calls: readonly Call[], delivery: Delivery): Promise<void> {
    const updater = new Updater(this.database, delivery, this.timeoutMs);
    const decider = new BatchDecider(calls, delivery.now, this.hints, this.database.locks);
    // A lane is one more row to write, which windows do without.
    const movesQuota = calls.some((call) => call.movesQuota);
    const lane = movesQuota ? new RecordLane(this.lanes.take()) : undefined;
    // The claims have the answers of an attempt that is in doubt only until the batch is abandoned.
    let answered: readonly Call[] = [];
    let isWritten = false;
    delivery.noteInquiry(async (asking) => {
      const verdict = isWritten ? 'applied' : await this.inquire(updater, lane, asking);
      return verdict === 'applied' ? answered : verdict;
    });
    const { names } = decider;
    const earlier = [...this.unfinished].filter((batch) => overlap(names, batch.names));
    let end!: () => void;
    const batch = { names, over: new Promise<void>((resolve) => (end = resolve)) };
    const leave = (): void => {
      this.unfinished.delete(batch);
      end();
    };
    this.unfinished.add(batch);
    updater.signal.addEventListener('abort', () => {
      if (delivery.mayHaveApplied) answered = calls.map((call) => call.copy());
      leave();
    });
    try {
      if (earlier.length > 0) await Promise.all(earlier.map(({ over }) => over));
      await this.run(updater, () => this.write(updater, decider, lane));
      isWritten = true;
      if (lane) this.lanes.free(lane.lane);
    } catch (error) {
      // No answer is to come after an error.
      if (!lane) delivery.noteInquiry(undefined);
      throw error;
    } finally {
      leave();
    }
  }

  /** It writes and deletes, since a server that is full or read-only still answers reads. */
  check(delivery: Delivery): Promise<void> {
    const updater = new Updater(this.database, delivery, this.timeoutMs);
    const plan: WritePlan = (_, now) => [
      { key: 'check', data: `[${now}]`, expiresAt: now },
      { key: 'check.none', data: null, expiresAt: now },
    ];
    return this.run(updater, async () => {
      while ((await updater.attempt([], plan, false)) !== 'written') await updater.pause(0);
    });
  }

  obstacles(): string[] {
    return this.database.obstacles?.() ?? [];
  }

  close(): void {
    this.sweeper.stop();
  }

  /** A batch that has no lane is known only by its own answer, if that still comes. */
  private async inquire(
    { latest }: Updater,
    lane: RecordLane | undefined,
    delivery: Delivery,
  ): Promise<Verdict<'applied'>> {
    if (lane) return lane.inquire(new Updater(this.database, delivery, this.timeoutMs));
    const answer = Promise.resolve(latest).catch(() => {});
    const isWritten = await Deadline.run(this.timeoutMs / 2, (deadline) => deadline.race(answer));
    return isWritten === true ? 'applied' : isWritten === false ? 'unapplied' : 'unknown';
  }

  private async run(updater: Updater, work: () => Promise<void>): Promise<void> {
    const { database } = this;
    const pings = detached(() =>
      setInterval(() => this.ping(updater), this.timeoutMs / PINGS_PER_TIMEOUT).unref(),
    );
    const stop = (): void => {
      clearInterval(pings);
      this.running.delete(updater);
      if (this.pinger === updater) this.pinger = undefined;
    };
    this.running.add(updater);
    updater.signal.addEventListener('abort', stop);
    try {
      updater.signal.throwIfAborted();
      if (!this.isSetUp) await database.setUp?.(updater.signal);
      this.isSetUp = true;
      await work();
    } catch (error) {
      const fix = database.fixFor?.(error);
      if (fix === undefined) throw error;
      throw new SetupError(`${database.name}: ${(error as Error).message}. ${fix}`, {
        cause: error,
      });
    } finally {
      stop();
    }
  }

  /** Tells a server that keeps a batch waiting for a lock from one that is silent. */
  private ping(updater: Updater): void {
    if (this.pinger) return;
    this.pinger = updater;
    const sentAt = performance.now();
    const vouch = (): void => this.running.forEach((waiting) => waiting.vouch(sentAt));
    // A server that cannot be pinged is left to the batch's own error or deadline.
    void this.database
      .ping(updater.signal)
      .then(vouch, () => {})
      .finally(() => this.pinger === updater && (this.pinger = undefined));
  }

  private async write(updater: Updater, decider: BatchDecider, lane?: RecordLane): Promise<void> {
    const turn = this.database.locks ? undefined : this.turnOf(decider.names);
    let longestLifeMs = 0;
    const plan: WritePlan = (records, now) => {
      const writes = decider.decide(records, now);
      if (writes) longestLifeMs = lastExpiryOf(writes, decider.names) - now;
      if (lane && writes?.length) writes.push(lane.mark(now));
      return writes && turn ? turn.admit(writes, records, now) : writes;
    };
    decider.followHints();
    for (;;) {
      const startedAt = performance.now();
      const keyCount = decider.keys.size;
      const keys = [...decider.keys, ...(turn?.keys ?? []), ...(lane ? [lane.key] : [])];
      const outcome = await updater.attempt(keys, plan);
      if (outcome === 'written') break;
      const attemptMs = performance.now() - startedAt;
      if (outcome === 'lost' && turn?.lose())
        await updater.attempt(
          turn.keys,
          (records, now) => turn.ask(records, now, attemptMs),
          false,
        );
      else if (decider.keys.size === keyCount) await updater.pause(attemptMs);
    }
    decider.leaveHints();
    this.sweeper.noteUse(longestLifeMs);
  }

  private turnOf(names: ReadonlySet<string>): Turn {
    const { recentNames } = this;
    const busy = [...names].filter((name) => recentNames.some((recent) => recent.has(name)));
    if (recentNames.push(names) > this.maxBatchesInFlight) recentNames.shift();
    return new Turn(names, new Set(busy), this.timeoutMs * 2);
  }
}

function overlap(some: ReadonlySet<string>, others: ReadonlySet<string>): boolean {
  for (const name of some) if (others.has(name)) return true;
  return false;
}

function lastExpiryOf(writes: readonly RecordWrite[], names: ReadonlySet<string>): number {
  let last = 0;
  for (const { key, expiresAt } of writes)
    if (names.has(key)) last = Math.max(last, expiresAt ?? 0);
  return last;
}

/** The store for any database of records. */
export function openDatabase(database: Database, settings: StoreSettings): Store {
  return new SharedStore(new RecordsDriver(database, settings.timeoutMs), settings);
}
