import { ALGORITHMS } from '../../core/algorithms/algorithm.js';
import { PAGE_ITEMS } from '../../core/algorithms/charge-log.js';
import { SlidingWindow } from '../../core/algorithms/sliding-window.js';
import type { Tally } from '../../core/algorithms/tally.js';
import { type Account, STEP_TOLERANCE_MS } from '../account.js';
import type { Budget } from '../claim.js';
import { storedWindowOf } from '../shared/driver.js';
import type { RecordWrite } from './backend.js';
import { decodeTally, encodePage, encodeTally } from './record-format.js';
import {
  type Extent,
  MAX_PAGE_DELETES,
  pageKey,
  type Reading,
  RecordPages,
} from './record-pages.js';

/** A page's expiry only catches what no write has deleted, so it can be generous. */
const PAGE_GRACE_MS = 600_000;

/** One key for the length of a transaction: made from its records, and turned back into writes. */
export class RecordAccount implements Account {
  readonly tally: Tally;
  readonly pages: RecordPages | undefined;
  /** How long its log was when it was read. */
  extent: Extent = { head: 0, length: 0 };
  skewMs = 0;
  isChanged = false;

  /** Starts as a key that was never seen. */
  constructor(
    private readonly name: string,
    budget: Budget,
    reading: Reading,
  ) {
    const tally = (this.tally = ALGORITHMS[budget.algorithm].create(storedWindowOf(budget)));
    if (!(tally instanceof SlidingWindow)) return;
    tally.log.pages = this.pages = new RecordPages(name, tally.log, reading);
  }

  /**
   * @param serverTime Absent when the batch is decided by the app's own clock.
   * @throws UnreadableRecordError
   */
  load(data: string, serverTime: number | undefined): void {
    const { tally } = this;
    this.skewMs = decodeTally(data, tally);
    if (tally instanceof SlidingWindow) {
      this.extent = { head: tally.log.head, length: tally.log.length };
    }
    if (serverTime !== undefined && tally.time > serverTime + this.skewMs + STEP_TOLERANCE_MS) {
      this.skewMs = tally.time - serverTime;
      this.isChanged = true;
    }
  }

  /** Stands in for an unreadable key, whose log may have been of any length. */
  replaceUnreadable(): void {
    this.pages?.clear({ head: 0, length: (MAX_PAGE_DELETES + 1) * PAGE_ITEMS });
  }

  save(): void {
    this.isChanged = true;
    // A key with nothing to remember starts anew, as it would in the next batch.
    if (this.tally.expiresAt > 0) return;
    this.tally.reset();
    this.skewMs = 0;
  }

  /** @param toServerTime What to add to the time of the batch to get the server's. */
  addWritesTo(writes: RecordWrite[], toServerTime: number): void {
    const { name, tally, skewMs } = this;
    if (!this.isChanged) return;
    const data = tally.expiresAt === 0 ? null : encodeTally(tally, skewMs);
    writes.push({ key: name, data, expiresAt: this.expiryAfter(tally.expiresAt, toServerTime) });
    if (!this.pages?.changed.size) return;

    // An entry is read until a write has passed it by a window, and that write lasts another.
    const lastUse = tally.time + 2 * tally.windowMs + PAGE_GRACE_MS;
    const expiresAt = this.expiryAfter(lastUse, toServerTime);
    for (const [id, page] of this.pages.changed) {
      writes.push({ key: pageKey(name, id), data: page && encodePage(page), expiresAt });
    }
  }

  /** Rounding up leaves an indexed expiry unchanged on most writes, which makes them cheap. */
  private expiryAfter(keyTime: number, toServerTime: number): number | null {
    if (keyTime === Infinity) return null;
    const step = Math.max(Math.ceil(this.tally.windowMs / 4), 2000);
    return (Math.ceil((keyTime - this.skewMs + toServerTime) / step) + 1) * step;
  }
}

/** Where the log in a sliding window's record stands. Returns undefined if it is unreadable. */
export function extentOf(data: string | undefined): Extent | undefined {
  const tally = new SlidingWindow(1);
  try {
    if (data !== undefined) decodeTally(data, tally);
    return tally.log;
  } catch {
    return undefined;
  }
}
