import type { Verdict } from '../store.js';
import { MAX_LAG_MS } from './server-clock.js';
import { type Assumptions, type Changes, TALLY_PAGE } from './statements.js';
import type { Decided, Transaction } from './transaction.js';

/** A batch decided from what this process believes is stored. It stands if the server agrees. */
export interface Guess extends Decided {
  assumptions: Assumptions;
}

/** Gives nothing for a batch that does more than overwrite tallies. */
export function guessFrom(transaction: Transaction): Guess | undefined {
  const progress = transaction.decide();
  if ('missing' in progress || !overwritesOnly(progress.changes)) return undefined;
  const { verdicts, changes, longestLifeMs } = progress;
  const tallies: Assumptions['tallies'] = [];
  for (const [name, rows] of transaction.rows) tallies.push([name, rows.get(TALLY_PAGE) as string]);
  const from = transaction.serverTime;
  // A refusal must still be one by the server's own time, or a caller's wait would not be true.
  const until = from + Math.min(MAX_LAG_MS, shortestWait(verdicts));
  return { verdicts, changes, longestLifeMs, assumptions: { tallies, from, until } };
}

function overwritesOnly({ droppedKeys, droppedPages, rows }: Changes): boolean {
  return (
    droppedKeys.length + droppedPages.length === 0 && rows.every(([, page]) => page === TALLY_PAGE)
  );
}

function shortestWait(verdicts: Verdict[][]): number {
  let shortest = Infinity;
  for (const ofCall of verdicts) {
    for (const { retryAfterMs } of ofCall) {
      if (retryAfterMs > 0) shortest = Math.min(shortest, retryAfterMs);
    }
  }
  return shortest;
}
