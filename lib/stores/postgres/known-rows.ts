import type { KeyRows } from './row-pages.js';
import { type Changes, TALLY_PAGE } from './statements.js';

/** Over all keys. A row is a few hundred bytes. */
const ROWS_KEPT = 8192;

/** Enough for the paths down a long log to its two ends and to a place between. */
const ROWS_KEPT_PER_KEY = 32;

/**
 * The rows that this process last saw. They are only a guess at what is stored, which the server
 * checks. A tally that has not changed vouches for its pages, since a change to them changes it.
 */
export class KnownRows {
  private byName = new Map<string, { rows: KeyRows; count: number }>();
  private rowCount = 0;

  /** The rows of all these keys, unless one of them is absent or unknown. */
  rowsOf(names: readonly string[]): Map<string, KeyRows> | undefined {
    const found = new Map<string, KeyRows>();
    for (const name of names) {
      const rows = this.byName.get(name)?.rows;
      if (!rows) return undefined;
      found.set(name, rows);
    }
    return found;
  }

  forget(names: Iterable<string>): void {
    if (this.byName.size === 0) return;
    for (const name of names) {
      this.rowCount -= this.byName.get(name)?.count ?? 0;
      this.byName.delete(name);
    }
  }

  /** Adds the known pages of each key whose tally was just read and is unchanged. */
  lendPages(read: Map<string, KeyRows>): void {
    for (const [name, rows] of read) {
      const known = this.byName.get(name)?.rows;
      if (!known || known.get(TALLY_PAGE) !== rows.get(TALLY_PAGE)) continue;
      for (const [page, data] of known) rows.set(page, data);
    }
  }

  /** Notes what a batch found, and what it then committed. It takes over the rows. */
  learn(found: Map<string, KeyRows>, { droppedKeys, droppedPages, rows: written }: Changes): void {
    for (const name of droppedKeys) found.get(name)?.clear();
    for (const [name, page] of droppedPages) found.get(name)?.delete(page);
    for (const [name, page, , data] of written) found.get(name)?.set(page, data);

    this.forget(found.keys());
    for (const [name, rows] of found) {
      if (!rows.has(TALLY_PAGE)) continue;
      if (rows.size > ROWS_KEPT_PER_KEY) forgetPages(rows);
      this.byName.set(name, { rows, count: rows.size });
      this.rowCount += rows.size;
    }
    if (this.rowCount <= ROWS_KEPT) return;
    this.byName = new Map();
    this.rowCount = 0;
  }
}

function forgetPages(rows: KeyRows): void {
  for (const page of rows.keys()) if (page !== TALLY_PAGE) rows.delete(page);
}
