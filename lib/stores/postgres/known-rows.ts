import type { KeyRows } from './row-pages.js';
import { type Changes, TALLY_PAGE } from './statements.js';

const KEYS_KEPT = 4096;
const ROWS_KEPT_PER_KEY = 4;

/**
 * The rows that this process last saw. They are only a guess at what is stored, which the server
 * checks. A tally that has not changed vouches for its pages, since a change to them changes it.
 */
export class KnownRows {
  private byName = new Map<string, KeyRows>();

  /** The rows of all these keys, unless one of them is absent or unknown. */
  rowsOf(names: readonly string[]): Map<string, KeyRows> | undefined {
    const found = new Map<string, KeyRows>();
    for (const name of names) {
      const rows = this.byName.get(name);
      if (!rows) return undefined;
      found.set(name, rows);
    }
    return found;
  }

  forget(names: Iterable<string>): void {
    if (this.byName.size > 0) for (const name of names) this.byName.delete(name);
  }

  /** Notes what a batch found, and what it then committed. It takes over the rows. */
  learn(found: Map<string, KeyRows>, { droppedKeys, droppedPages, rows: written }: Changes): void {
    for (const name of droppedKeys) found.get(name)?.clear();
    for (const [name, page] of droppedPages) found.get(name)?.delete(page);
    for (const [name, page, , data] of written) {
      if (page === TALLY_PAGE) found.get(name)?.set(page, data);
      else found.get(name)?.delete(page);
    }

    if (this.byName.size + found.size > KEYS_KEPT) this.byName = new Map();
    for (const [name, rows] of found) {
      if (rows.size > ROWS_KEPT_PER_KEY) forgetPages(rows);
      if (rows.has(TALLY_PAGE)) this.byName.set(name, rows);
      else this.byName.delete(name);
    }
  }
}

function forgetPages(rows: KeyRows): void {
  for (const page of rows.keys()) if (page !== TALLY_PAGE) rows.delete(page);
}
