import type { KeyRows } from './row-pages.js';
import { type Changes, TALLY_PAGE } from './statements.js';

const KEYS_KEPT = 4096;
const ROWS_KEPT_PER_KEY = 4;

/** After another process has changed a key, it must be found unchanged this often to be guessed. */
const DOUBT = 2;

interface Known {
  rows: KeyRows;
  doubt: number;
}

/**
 * The rows that this process last saw. They are only a guess at what is stored, which the server
 * checks. A tally that has not changed vouches for its pages, since a change to them changes it.
 */
export class KnownRows {
  private byName = new Map<string, Known>();

  /** The rows of all these keys, unless one of them is absent, unknown, or busy elsewhere. */
  guess(names: readonly string[]): Map<string, KeyRows> | undefined {
    const guessed = new Map<string, KeyRows>();
    for (const name of names) {
      const known = this.byName.get(name);
      if (known?.doubt !== 0) return undefined;
      guessed.set(name, known.rows);
    }
    return guessed;
  }

  /** Notes what a batch found, and what it then committed. It takes over the rows. */
  learn(found: Map<string, KeyRows>, { droppedKeys, droppedPages, rows: written }: Changes): void {
    if (this.byName.size + found.size > KEYS_KEPT) this.byName = new Map();
    const { byName } = this;
    for (const [name, rows] of found) {
      const known = byName.get(name);
      const isAsLeft = rows.get(TALLY_PAGE) === known?.rows.get(TALLY_PAGE);
      byName.set(name, { rows, doubt: isAsLeft ? Math.max((known?.doubt ?? 0) - 1, 0) : DOUBT });
      if (rows.size > ROWS_KEPT_PER_KEY) forgetPages(rows);
    }

    for (const name of droppedKeys) found.get(name)?.clear();
    for (const [name, page] of droppedPages) found.get(name)?.delete(page);
    for (const [name, page, , data] of written) {
      if (page === TALLY_PAGE) found.get(name)?.set(page, data);
      else found.get(name)?.delete(page);
    }
    for (const [name, rows] of found) if (!rows.has(TALLY_PAGE)) byName.delete(name);
  }
}

function forgetPages(rows: KeyRows): void {
  for (const page of rows.keys()) if (page !== TALLY_PAGE) rows.delete(page);
}
