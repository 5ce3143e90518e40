import { setTimeout as sleep } from 'node:timers/promises';
import { type Delivery, PATIENCE, SetupError } from '../shared/driver.js';
import type { DecideWrites, RecordWrite } from './backend.js';
import type { Database } from './database.js';

/** A pause before another attempt is up to this, and the length of the last attempt. */
const RETRY_PAUSE_MS = 10;

/** What one update came to. It is `'put-off'` if it ended before there was anything to write. */
export type UpdateResult = 'written' | 'lost' | 'put-off';

/** Returns undefined to write nothing and try again. */
export type WritePlan = (...read: Parameters<DecideWrites>) => RecordWrite[] | undefined;

/** The updates that one delivery makes. It keeps the delivery told of what may have happened. */
export class Updater {
  /** What the database answers, or has answered, to the latest attempt. */
  latest: Promise<unknown> | undefined;

  private readonly abandoning = new AbortController();
  /** Whether a ping has shown that the server is up while an attempt waited. */
  private isVouchedFor = false;
  private attemptingSince = Infinity;
  private pauses = 0;

  constructor(
    private readonly database: Database,
    private readonly delivery: Delivery,
    private readonly timeoutMs: number,
  ) {
    delivery.whenAbandoned(() => this.abandoning.abort(new Error('the batch was abandoned')));
  }

  get signal(): AbortSignal {
    return this.abandoning.signal;
  }

  /** A ping that was answered only once an attempt had ended may have used that one's connection. */
  vouch(pingSentAt: number): void {
    this.isVouchedFor ||= this.attemptingSince <= pingSentAt;
    this.delivery.heard();
  }

  /** One transaction. `plan` is not called once the delivery is abandoned. */
  async attempt(
    keys: readonly string[],
    plan: WritePlan,
    chargesBudgets = true,
  ): Promise<UpdateResult> {
    const { database, delivery, signal } = this;
    signal.throwIfAborted();
    let writes: RecordWrite[] | undefined;
    let wasRead = false;
    const decide: DecideWrites = (records, now) => {
      if (signal.aborted) return [];
      delivery.heard();
      wasRead = Number.isSafeInteger(now) && records instanceof Map;
      writes = wasRead ? plan(records, now) : undefined;
      if (writes?.length && chargesBudgets) delivery.noteDoubt(true);
      return writes ?? [];
    };
    // A short wait for a lock shows that the server is not silent, but loses its place in line.
    const lockWaitMs = Math.ceil(this.timeoutMs * (this.isVouchedFor ? PATIENCE : 0.5));
    let isWritten: unknown;
    this.attemptingSince = performance.now();
    try {
      isWritten = await (this.latest = database.update(keys, decide, signal, lockWaitMs));
    } catch (error) {
      if (database.isRejection?.(error)) delivery.noteDoubt(false);
      throw error;
    }
    this.attemptingSince = Infinity;
    signal.throwIfAborted();
    delivery.heard();
    if (isWritten === false) delivery.noteDoubt(false);
    else if (isWritten !== true || !wasRead) throw new SetupError(BROKEN_BACKEND);
    return !writes ? 'put-off' : isWritten ? 'written' : 'lost';
  }

  /** Waits a random time, which grows a little, so that writers who collided drift apart. */
  pause(attemptMs: number): Promise<void> {
    const longestMs = Math.min(++this.pauses, RETRY_PAUSE_MS) + attemptMs;
    return sleep(Math.random() * Math.min(longestMs, this.timeoutMs / 10));
  }
}

const BROKEN_BACKEND =
  "A backend's update must call decide with a Map and a whole number of milliseconds, and return " +
  'true or false. Try it with checkBackend from nestjs-token-limiter/testing.';
