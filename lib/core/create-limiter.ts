import { type Algorithm, checkAlgorithm } from './algorithms/algorithm.js';
import { checkCost, checkTime, checkWhole, invalid, MAX_LIMIT, MAX_WINDOW_MS } from './bounds.js';
import { type Clock, steadyClock } from './clock.js';
import { DEFAULT_MAX_KEYS, Keyspace } from './keyspace/keyspace.js';
import { SWEEP_TICK_MS } from './keyspace/sweeper.js';
import type { TallyTable } from './keyspace/tally-table.js';

/**
 * Tells the sweeper the time when callers pass their own. Times that follow real time are taken
 * to run on while nobody calls, so idle keys are freed. Any others, such as a simulation's, stand
 * still until the next call, so no key is freed early.
 */
class CallersClock {
  /** The time of the latest call. */
  latest = 0;
  private latestAtLastRead = -1;
  private source: Clock | undefined;

  read(): number {
    const { latest } = this;
    if (latest !== this.latestAtLastRead) {
      this.latestAtLastRead = latest;
      this.source = [steadyClock, () => Date.now()].find((clock) => {
        const lead = clock() - latest;
        return lead >= 0 && lead <= 4 * SWEEP_TICK_MS;
      });
    }
    return this.source?.() ?? latest;
  }
}

/** The answer of {@link Limiter.tryConsume}. Its times count from the `now` that was given. */
export interface LimiterResult {
  /** Whether the cost fitted, and so was charged. */
  allowed: boolean;
  /** The limit per window. */
  limit: number;
  /** What is left after this call. */
  remaining: number;
  /** The time until the whole limit is available again. */
  resetMs: number;
  /** 0 when allowed, `Infinity` when the cost exceeds the limit, and else the exact wait. */
  retryAfterMs: number;
}

/** One limit, counted per key in this process. A refused call costs nothing. */
export interface Limiter {
  /**
   * Charges `cost` if it fits, and tells whether it did.
   *
   * @param now In milliseconds. A time before the key's last charge counts as that time. Defaults
   *   to a clock that steps of the system clock do not move.
   * @param cost Defaults to 1. A fraction rounds up.
   */
  allow(key: string | number, now?: number, cost?: number): boolean;

  /** Like {@link allow}, and also tells what is left and how long to wait. */
  tryConsume(key: string | number, now?: number, cost?: number): LimiterResult;
}

class MemoryLimiter implements Limiter {
  private readonly clock = new CallersClock();
  private readonly keyspace = new Keyspace(DEFAULT_MAX_KEYS, () => this.clock.read());
  private readonly table: TallyTable;

  constructor(
    algorithm: Algorithm,
    private readonly limit: number,
    windowMs: number,
  ) {
    this.table = this.keyspace.table('', algorithm, windowMs);
  }

  allow(key: string | number, now?: number, cost: number = 1): boolean {
    const amount = checkCost(cost, 'cost');
    const time = this.open(key, now);
    const allowed = this.table.tally.fits(time, this.limit, amount);
    if (allowed) this.charge(time, amount);
    this.keyspace.trim(time);
    return allowed;
  }

  tryConsume(key: string | number, now?: number, cost: number = 1): LimiterResult {
    const amount = checkCost(cost, 'cost');
    const time = this.open(key, now);
    const { limit } = this;
    const { tally } = this.table;
    const retryAfterMs = tally.waitFor(time, limit, amount);
    const allowed = retryAfterMs === 0;
    if (allowed) this.charge(time, amount);
    const remaining = limit - tally.usedAt(time);
    const resetMs = Math.max(tally.expiresAt - time, 0);
    this.keyspace.trim(time);
    return { allowed, limit, remaining, resetMs, retryAfterMs };
  }

  /** Opens the key in the table, and returns the time of the call. */
  private open(key: string | number, now: number | undefined): number {
    const time = now === undefined ? steadyClock() : checkTime(now, 'now');
    this.table.open(typeof key === 'string' ? key : numberAsKey(key));
    this.clock.latest = time;
    return time;
  }

  private charge(time: number, amount: number): void {
    if (amount === 0) return;
    this.table.tally.charge(time, this.limit, amount);
    this.table.save();
  }
}

function numberAsKey(key: unknown): string {
  if (Number.isFinite(key)) return String(key);
  throw invalid('key', 'a string or a finite number', key);
}

/**
 * Makes a synchronous limiter that needs no Nest. It frees idle keys by itself. At 1,000,000 keys
 * it forgets those that have used the smallest share of the limit.
 *
 * @param limitPerWindow A whole number from 0 to 10^15 - 1.
 * @param windowMs A whole number from 1 to 366 days' worth.
 * @example
 * const limiter = createLimiter('sliding-window', 100_000, 60_000);
 * limiter.allow('alice', Date.now(), prompt.length / 4);
 */
export function createLimiter(
  algorithm: Algorithm,
  limitPerWindow: number,
  windowMs: number,
): Limiter {
  return new MemoryLimiter(
    checkAlgorithm(algorithm, 'algorithm'),
    checkWhole(limitPerWindow, 0, MAX_LIMIT, 'limitPerWindow'),
    checkWhole(windowMs, 1, MAX_WINDOW_MS, 'windowMs'),
  );
}
