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

/** What a batch was decided on without asking the server. */
export interface Assumptions {
  tallies: [key: string, data: string][];
  /** The very millisecond in which the statement reaches the server. */
  serverTime: number;
}

export const SWEEP_ROWS = 500;

const NOW_MS = 'floor(extract(epoch FROM clock_timestamp()) * 1000)::bigint';
const ARRIVAL_MS = 'extract(epoch FROM statement_timestamp()) * 1000';

/**
 * The time, when the statement arrived, and each row's key, page and data, with spaces between.
 * One text is cheaper to send than many rows, and the type parsers that an app sets on `pg` leave
 * it alone.
 */
const READING = `concat_ws(' ', ${NOW_MS}, ${ARRIVAL_MS}, string_agg(concat_ws(' ', key, page, data), ' ')) AS text`;

const quoteName = (name: string): string => `"${name.replaceAll('"', '""')}"`;
const textArray = (values: readonly string[]): string => `'{${values.join(',')}}'::text[]`;
const numberArray = (values: readonly (number | 'NULL')[]): string =>
  `'{${values.join(',')}}'::bigint[]`;
const pageRefs = (refs: PageRef[]): string =>
  `unnest(${textArray(refs.map(([key]) => key))}, ${numberArray(refs.map(([, page]) => page))})`;
const timestamp = (time: number): string => `'${new Date(time).toISOString()}'`;

/**
 * The SQL for one table. Several statements travel in one round trip, which rules out parameters.
 * That is safe because every value is a number, a URL-safe hash made by this package, or a row that
 * `row-format.ts` has written or checked: no text from a caller gets here.
 *
 * A key is guarded by an advisory lock, which works before its row exists and writes nothing.
 * A transaction takes its locks at the start and in one order, and the other statements only try
 * theirs, so nothing can deadlock.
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
   * Opens a transaction, locks the keys, and reads each one's tally. With `hasPages` it also reads
   * each key's oldest page, which expiry is about to need. Every statement is planned anew on each
   * call, so several small ones beat one clever one.
   */
  lockAndRead(
    keys: readonly string[],
    hasPages: boolean,
    lockWaitMs: number,
    idleMs: number,
  ): string {
    const list = textArray(keys.toSorted());
    const rows = hasPages
      ? `unnest(${list}) wanted, LATERAL (
          SELECT key, page, data FROM ${this.table} WHERE key = wanted AND page >= 0 ORDER BY page LIMIT 2
        ) first_rows`
      : `${this.table} WHERE key = ANY(${list}) AND page = 0`;
    return `
      BEGIN ISOLATION LEVEL READ COMMITTED;
      SET LOCAL lock_timeout = ${lockWaitMs};
      SET LOCAL idle_in_transaction_session_timeout = ${idleMs};
      SELECT count(pg_advisory_xact_lock(hashtextextended(key, ${this.lockSeed}))) FROM unnest(${list}) key;
      SELECT ${READING} FROM ${rows}`;
  }

  readPages(refs: PageRef[]): string {
    const data = `SELECT data FROM ${this.table} WHERE key = wanted_key AND page = wanted_page`;
    return `
      SELECT ${READING} FROM (
        SELECT wanted_key AS key, wanted_page AS page, coalesce((${data}), '') AS data
        FROM ${pageRefs(refs)} wanted(wanted_key, wanted_page)
      ) pages`;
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
      const columns = [
        textArray(rows.map(([key]) => key)),
        numberArray(rows.map(([, page]) => page)),
        numberArray(rows.map(([, , expiry]) => expiry ?? 'NULL')),
        `string_to_array('${rows.map((row) => row[3]).join(' ')}', ' ')`,
      ];
      sql += `
        INSERT INTO ${table} (key, page, expires_at, data) SELECT unnest(${columns.join('), unnest(')})
        ON CONFLICT (key, page) DO UPDATE SET expires_at = excluded.expires_at, data = excluded.data;`;
    }
    return `${sql}COMMIT`;
  }

  /**
   * Overwrites tallies if all the assumptions hold and no key is locked, and else does nothing. It
   * touches a row for each change then, or with no change, one for each tally.
   *
   * It waits for no key's lock. A commit that comes between its snapshot and its lock is noticed,
   * because PostgreSQL tests a row again if it has changed by the time it is locked.
   */
  writeIf({ tallies, serverTime }: Assumptions, rows: Changes['rows'], lockWaitMs: number): string {
    const { table } = this;
    const byKey = (cases: [key: string, value: string][]): string =>
      cases.length === 1
        ? `'${cases[0][1]}'`
        : `CASE key ${cases.map(([key, value]) => `WHEN '${key}' THEN '${value}'`).join(' ')} END`;
    const among = (list: [key: string, ...unknown[]][]): string =>
      `key IN (${list.map(([key]) => `'${key}'`).join(',')}) AND page = 0`;
    const holds =
      `data = ${byKey(tallies)} ` +
      `AND date_trunc('milliseconds', statement_timestamp()) = ${timestamp(serverTime)}`;
    const start = `SET LOCAL lock_timeout = ${lockWaitMs};`;
    if (rows.length === 0)
      return `${start} SELECT FROM ${table} WHERE ${among(tallies)} AND ${holds}`;

    // Without the CASE, a scan of the table could lock keys before it has looked at them.
    const lock = `pg_try_advisory_xact_lock(hashtextextended(key, ${this.lockSeed}))`;
    const isHeld = `${among(tallies)} AND CASE WHEN ${holds} THEN ${lock} END`;
    const heldCount = `SELECT count(*) FROM (SELECT FROM ${table} WHERE ${isHeld} FOR UPDATE) held`;
    return `${start} UPDATE ${table} SET
      expires_at = ${byKey(rows.map(([key, , expiry]) => [key, String(expiry)]))}::bigint,
      data = ${byKey(rows.map(([key, , , data]) => [key, data]))}
      WHERE ${tallies.length === 1 ? isHeld : `${among(rows)} AND (${heldCount}) = ${tallies.length}`}`;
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
