import { LRUCache } from 'lru-cache';
import { PAGE_ITEMS } from '../../core/algorithms/charge-log.js';
import { SlidingWindow } from '../../core/algorithms/sliding-window.js';
import type { RecordAccount } from './record-account.js';
import { type Extent, likelyPages } from './record-pages.js';

const MAX_HINTS = 10_000;

/** Allows for the time that a batch takes to reach its records. */
const LEAD_MS = 1000;

interface Hint extends Extent {
  lastRead: number[];
  /** The time of the batch that left it, less `performance.now()` then. */
  clockOffset: number;
  /** Until this time, a plain charge needs only the tally. */
  quietUntil: number;
}

/**
 * Remembers where the long logs stood, so that the pages which a batch needs are read along with
 * their tally. A hint that is out of date costs one more transaction, and never a wrong answer.
 */
export class PageHints {
  private readonly hints = new LRUCache<string, Hint>({ max: MAX_HINTS });

  /**
   * @param marks The entries that the batch corrects.
   * @param givenTime Absent for the server's clock.
   */
  pagesOf(name: string, marks: readonly number[], givenTime: number | undefined): number[] {
    const hint = this.hints.get(name);
    if (!hint) return [];
    const now = givenTime ?? performance.now() + hint.clockOffset + LEAD_MS;
    if (marks.length === 0 && now < hint.quietUntil) return hint.lastRead;
    return [...hint.lastRead, ...likelyPages(hint, marks)];
  }

  /** @param now The time at which the batch was decided. */
  note(name: string, { tally, pages, extent }: RecordAccount, now: number): void {
    if (!pages || !(tally instanceof SlidingWindow)) return;
    const isShared = this.hints.get(name)?.length !== extent.length;
    this.hints.delete(name);
    const { head, length } = tally.log;
    if (length <= PAGE_ITEMS) return;
    // A full page is summed up by the next charge, and another process may fill one at any time.
    const mayFill = isShared || length % PAGE_ITEMS === 0;
    this.hints.set(name, {
      head,
      length,
      lastRead: [...pages.read.keys()],
      clockOffset: now - performance.now(),
      quietUntil: mayFill ? -Infinity : tally.oldest + tally.windowMs,
    });
  }
}
