import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import type { RecordBackend } from 'nestjs-token-limiter';
import { MongoDatabase } from '../../../lib/stores/records/databases/mongo-store.js';
import { MySqlDatabase } from '../../../lib/stores/records/databases/mysql-store.js';
import { SqliteDatabase } from '../../../lib/stores/records/databases/sqlite-store.js';
import type { Backend, Target } from './backends.js';

/** A code block of the manual, from under a heading. */
export function fromManual(page: string, heading: string, language: string) {
  const text = readFileSync(new URL(`../../../docs/${page}`, import.meta.url), 'utf8');
  const section = text.split(`\n## ${heading}\n`)[1];
  return new RegExp('```' + language + '\\n([^]*?)```').exec(section)![1];
}

/** A connection of the test's own to an SQLite file. */
export function openSqlite({ library, name }: Target) {
  const loaded = createRequire(import.meta.url)(library);
  return new (loaded.DatabaseSync ?? loaded)(name);
}

export interface StoredRecord {
  key: string;
  expiresAt: number | null;
  data: string;
}

/** Reads and changes a store's records behind its back, in each database's own terms. */
export function recordsOf({ kind, server }: Backend, where: Target) {
  const table = where.space;
  const sql = async (text: string): Promise<any[]> => {
    if (kind !== 'SQLite') return server.query(text);
    const database = openSqlite(where);
    try {
      database.exec('PRAGMA busy_timeout = 5000');
      return text.startsWith('SELECT') ? database.prepare(text).all() : database.exec(text);
    } finally {
      database.close();
    }
  };
  const mongo = (work: (collection: any) => Promise<any>) =>
    server.use((db: any) => work(db.collection(table)));
  const keyColumn =
    { PostgreSQL: `key || CASE page WHEN 0 THEN '' ELSE '/' || page END`, SQLite: 'key' }[
      kind as string
    ] ?? 'id';

  return {
    /** Those of budgets, in the order of their keys. */
    async all(): Promise<StoredRecord[]> {
      const rows: any[] = await (kind === 'MongoDB'
        ? mongo((collection) => collection.find().toArray())
        : sql(`SELECT ${keyColumn} AS _id, expires_at, data FROM ${table} WHERE data IS NOT NULL`));
      return rows
        .map(({ _id, expires_at, expiresAt = expires_at, data }) => ({
          key: String(_id),
          expiresAt: expiresAt === null ? null : Number(expiresAt),
          data: String(data),
        }))
        .filter(({ key }) => /^[\w-]{22}:[\w-]{11}([/:]|$)/.test(key))
        .sort((a, b) => (a.key < b.key ? -1 : 1));
    },
    setData: (key: string, data: string) =>
      kind === 'MongoDB'
        ? mongo((collection) => collection.updateOne({ _id: key }, { $set: { data } }))
        : sql(`UPDATE ${table} SET data = '${data}' WHERE ${keyColumn} = '${key}'`),
    /** As if time had passed on the server. */
    age: (ms: number) =>
      kind === 'MongoDB'
        ? mongo((collection) =>
            collection.updateMany({ expiresAt: { $ne: null } }, { $inc: { expiresAt: -ms } }),
          )
        : sql(`UPDATE ${table} SET expires_at = expires_at - ${ms} WHERE expires_at < 1e18`),
    drop: () =>
      kind === 'MongoDB' ? mongo((collection) => collection.drop()) : sql(`DROP TABLE ${table}`),
    sql,
    mongo,
  };
}

/** The backend under a store, on that store's client. PostgreSQL's keeps no expiry for a page. */
export function backendOf(kind: string, client: any, table: string): RecordBackend {
  if (kind === 'SQLite') return new SqliteDatabase(client, [table]);
  if (kind === 'MongoDB') return new MongoDatabase(client.db(), table);
  return new MySqlDatabase(client.pool ?? client, [table]);
}
