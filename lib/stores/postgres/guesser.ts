import type { Call } from '../shared/driver.js';
import { KnownRows } from './known-rows.js';
import { type Assumptions, type Changes, TALLY_PAGE } from './statements.js';
import { type Decided, Transaction } from './transaction.js';

/** A larger batch has many to share its round trips, and one changed key would void it all. */
const MAX_KEYS = 16;

const MAX_CREDIT = 4;

/** Where guesses mostly fail, one is still tried after this many transactions. */
const TRANSACTIONS_PER_RETRY = 16;

/** A batch decided without asking the server. It stands only if its assumptions are exactly right. */
export interface Guess extends Decided {
  transaction: Transaction;
  assumptions: Assumptions;
}

/** Decides small batches from the rows last seen, at the time when the server will get them. */
export class Guesser {
  private readonly known = new KnownRows();
  /** What to add to `performance.now()` for the server's time when a statement sent then arrives. */
  private arrivalOffset = 0;
  /** Round trips saved of late, less those wasted. */
  private credit = MAX_CREDIT;

  /** Gives nothing for a batch that is not worth a try, or that does more than overwrite tallies. */
  guess(calls: readonly Call[], now: number | undefined, names: string[]): Guess | undefined {
    const rows = this.credit >= 1 && names.length <= MAX_KEYS && this.known.rowsOf(names);
    if (!rows) return undefined;
    const serverTime = Math.floor(performance.now() + this.arrivalOffset);
    const transaction = new Transaction(calls, now, rows, serverTime);
    const progress = transaction.decide();
    if ('missing' in progress || !overwritesOnly(progress.changes)) return undefined;
    const { verdicts, changes, longestLifeMs } = progress;
    const tallies: Assumptions['tallies'] = [];
    for (const [name, ofKey] of rows) tallies.push([name, ofKey.get(TALLY_PAGE) as string]);
    return { verdicts, changes, longestLifeMs, transaction, assumptions: { tallies, serverTime } };
  }

  noteGuess(wasRight: boolean): void {
    this.credit = Math.min(this.credit + (wasRight ? 1 : -1), MAX_CREDIT);
  }

  /**
   * Learns the server's time from a transaction's first answer, and spares it reading known pages.
   *
   * @param sentAt By `performance.now()`.
   */
  noteOpening({ rows, openedAt }: Transaction, sentAt: number): void {
    this.arrivalOffset = openedAt - sentAt;
    if (rows.size <= MAX_KEYS) this.known.lendPages(rows);
    if (this.credit < 1) this.credit += 1 / TRANSACTIONS_PER_RETRY;
  }

  /** No row may outlive a change by this process: its receipts would name charges that it lacks. */
  noteCommit({ rows }: Transaction, changes: Changes): void {
    if (rows.size <= MAX_KEYS) this.known.learn(rows, changes);
    else this.known.forget(rows.keys());
  }
}

function overwritesOnly({ droppedKeys, droppedPages, rows }: Changes): boolean {
  return (
    droppedKeys.length + droppedPages.length === 0 && rows.every(([, page]) => page === TALLY_PAGE)
  );
}
