import { digest } from '../../core/digest.js';

/** The row that holds a key's tally. Its other rows are the pages of a sliding window. */
export const TALLY_PAGE = 0;

export type PageRef = [key: string, page: number];

export interface Changes {
  /** Keys whose rows all go, before `rows` are written. */
  droppedKeys: string[];
  droppedPages: PageRef[];
  rows: [key: string, page: number, expiresAt: number | null, data: string][];
}

/** Text only, so that the type parsers that an app sets on `pg` change nothing. */
export interface Row {
  key: string;
  page: string;
  data: string;
}

export const SWEEP_ROWS = 500;

const NOW_MS = 'floor(extract(epoch FROM clock_timestamp()) * 1000)::bigint';

const quoteName = (name: string): string => `"${name.replaceAll('"', '""')}"`;
const textArray = (values: readonly unknown[]): string => `'{${values.join(',')}}'::text[]`;
const pageRefs = (refs: PageRef[]): string =>
  `unnest(${textArray(refs.map(([key]) => key))}, '{${refs.map(([, page]) => page).join(',')}}'::bigint[])`;

/**
 * The SQL for one table. Several statements travel in one round trip, which rules out parameters.
 * That is safe because every value is a number or a URL-safe hash made by this package: no text
 * from a caller gets here.
 *
 * A key is guarded by an advisory lock, which works before its row exists and writes nothing.
 * Locks are taken at the start and in one order, so transactions cannot deadlock.
 */
export class Statements {
  private readonly table: string;
  /** Keeps apart the locks of different tables. Two names for one table must agree on it. */
  private readonly lockSeed: number;

  constructor(path: readonly string[]) {
    this.table = path.map(quoteName).join('.');
    this.lockSeed = Buffer.from(digest(path[path.length - 1]), 'base64url').readUInt32BE();
  }

  /** `IF NOT EXISTS` alone fails when two processes run it at once. */
  createTable(): string {
    return `
      SELECT pg_advisory_xact_lock(${this.lockSeed});
      CREATE TABLE IF NOT EXISTS ${this.table} (
        key text COLLATE "C" NOT NULL,
        page bigint NOT NULL,
        expires_at bigint,
        data text NOT NULL,
        PRIMARY KEY (key, page)
      ) WITH (fillfactor = 70);
      CREATE INDEX IF NOT EXISTS rate_limit_expiry_${this.lockSeed} ON ${this.table} (expires_at)
        WHERE expires_at IS NOT NULL`;
  }

  /**
   * Opens a transaction, locks the keys, and reads the time, in a row with no key, and each key's
   * tally. With `hasPages` it also reads each key's oldest page, which expiry is about to need.
   * Every statement is planned anew on each call, so several small ones beat one clever one.
   */
  lockAndRead(
    keys: readonly string[],
    hasPages: boolean,
    lockWaitMs: number,
    idleMs: number,
  ): string {
    const list = textArray(keys.toSorted());
    const rows = hasPages
      ? `SELECT wanted AS key, page::text, data FROM unnest(${list}) wanted, LATERAL (
          SELECT page, data FROM ${this.table} WHERE key = wanted AND page >= 0 ORDER BY page LIMIT 2
        ) first_rows`
      : `SELECT key, page::text, data FROM ${this.table} WHERE key = ANY(${list}) AND page = 0`;
    return `
      BEGIN ISOLATION LEVEL READ COMMITTED;
      SET LOCAL lock_timeout = ${lockWaitMs};
      SET LOCAL idle_in_transaction_session_timeout = ${idleMs};
      SELECT pg_advisory_xact_lock(hashtextextended(unnest(${list}), ${this.lockSeed}));
      SELECT '' AS key, ${NOW_MS}::text AS data;
      ${rows}`;
  }

  readPages(refs: PageRef[]): string {
    return `
      SELECT wanted_key AS key, wanted_page::text AS page,
        (SELECT data FROM ${this.table} WHERE key = wanted_key AND page = wanted_page) AS data
      FROM ${pageRefs(refs)} wanted(wanted_key, wanted_page)`;
  }

  writeAndCommit({ droppedKeys, droppedPages, rows }: Changes): string {
    const { table } = this;
    let sql = '';
    if (droppedKeys.length > 0) {
      sql += `DELETE FROM ${table} WHERE key = ANY(${textArray(droppedKeys)});`;
    }
    if (droppedPages.length > 0) {
      sql += `DELETE FROM ${table} WHERE (key, page) IN (SELECT * FROM ${pageRefs(droppedPages)});`;
    }
    if (rows.length > 0) {
      const values = rows.map(
        ([key, page, expiry, data]) => `('${key}',${page},${expiry},'${data}')`,
      );
      sql += `
        INSERT INTO ${table} (key, page, expires_at, data) VALUES ${values.join(',')}
        ON CONFLICT (key, page) DO UPDATE SET expires_at = excluded.expires_at, data = excluded.data;`;
    }
    return `${sql}COMMIT`;
  }

  /** Deletes some expired keys with their pages. It waits for no lock, and leaves a busy key. */
  sweep(): string {
    return `
      WITH due AS MATERIALIZED (
        SELECT key FROM ${this.table} WHERE expires_at < (SELECT ${NOW_MS})
        LIMIT ${SWEEP_ROWS} FOR UPDATE SKIP LOCKED
      )
      DELETE FROM ${this.table} WHERE key = ANY(ARRAY(
        SELECT key FROM due WHERE pg_try_advisory_xact_lock(hashtextextended(key, ${this.lockSeed}))
      ))`;
  }
}
