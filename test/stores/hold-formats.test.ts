import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { expect, it } from 'vitest';
import { fakeClock } from '../support/app.js';
import { type Backend, DATABASES, describeServers, startOn } from './support/backends.js';
import { recordsOf } from './support/databases.js';

/**
 * The fixtures hold the books and tickets of `history`, which every later release must open. All
 * databases store the same text, so they share one. `WRITE_MISSING_FIXTURES=1` makes one for a new format.
 */

const START = 1_800_000_000_000;
const HOUR_MS = 3_600_000;
const plan = { key: 'user', limit: 1000, period: 'month', name: 'budget' } as const;

type App = Awaited<ReturnType<typeof start>>;

async function history({ limiter }: App) {
  await limiter.reserve('plan', 'ann', { cost: 100 });
  await limiter.reserve('plan', 'ann', { cost: 20, id: 'video', holdFor: '2h' });
  await limiter.reserve('plan', 'ann', { cost: 3, id: 'ключ', holdFor: '1h' });
  await limiter.settle('plan', 'ann', { cost: 45, id: 7 });
}

const isOfAnn = (key: string) => key.includes('Km4pclXXxBoiOYULnLzN');
const isTicket = (key: string) => /:[\w-]{11}:[\w-]{22}$/.test(key);

async function start(backend: Backend) {
  const where = backend.target();
  const clock = fakeClock(START);
  const app = await startOn(where, { policies: { plan }, clock: clock.read });
  const { client } = app;
  const records = recordsOf(backend, where);
  const table = where.space;

  /** By key: the text of a record, or the bytes of a Redis string in base64. */
  const dump = async (): Promise<Record<string, string>> => {
    if (backend.kind !== 'Redis')
      return Object.fromEntries((await records.all()).map(({ key, data }) => [key, data]));
    const keys = (await client.keys(`${table}*`)).filter(isOfAnn).sort();
    const values = await client.mgetBuffer(keys);
    return Object.fromEntries(
      keys.map((key, at) => [key.slice(table.length), values[at].toString('base64')]),
    );
  };
  const put = (key: string, data: string) => {
    if (backend.kind === 'Redis') return client.set(table + key, Buffer.from(data, 'base64'));
    if (backend.kind === 'MongoDB')
      return records.mongo((collection) => collection.insertOne({ _id: key, data }));
    const columns = { PostgreSQL: 'key, data, page', SQLite: 'key, data, expires_at' };
    const last = backend.kind === 'SQLite' ? 'NULL' : 0;
    const into = `${table} (${columns[backend.kind] ?? 'id, data, version'})`;
    return records.sql(`INSERT INTO ${into} VALUES ('${key}', '${data}', ${last})`);
  };
  return { ...app, clock, dump, put };
}

describeServers(['Redis', ...DATABASES], (backend) => {
  const isRedis = backend.kind === 'Redis';
  const file = new URL(`fixtures/${isRedis ? 'redis' : 'records'}-1-holds.json`, import.meta.url);

  async function startOnFixture(change = (_key: string, data: string) => data) {
    if (process.env.WRITE_MISSING_FIXTURES && !existsSync(file)) {
      const writer = await start(backend);
      await history(writer);
      writeFileSync(file, `${JSON.stringify(await writer.dump(), null, 2)}\n`);
    }
    const app = await start(backend);
    for (const [key, data] of Object.entries<string>(JSON.parse(readFileSync(file, 'utf8'))))
      await app.put(key, change(key, data));
    return app;
  }

  it('carries on from the books and tickets of stored format 1', async () => {
    const { limiter, clock } = await startOnFixture();
    const usageAfter = async (ms: number) => {
      clock.now = START + ms;
      const [{ used, held }] = await limiter.usage('plan', 'ann');
      return [used, held];
    };
    expect(await usageAfter(44_999)).toEqual([168, 123]);
    expect(await usageAfter(45_000)).toEqual([68, 23]);
    expect(await usageAfter(HOUR_MS)).toEqual([65, 20]);
    const charges: unknown[] = [];
    limiter.charges$.subscribe(({ cost, time }) => charges.push([cost.tokens, +time - START]));
    expect(await limiter.settle('plan', 'ann', { cost: 1, id: 7 })).toBe(false);
    expect(await limiter.settle('plan', 'ann', { cost: 9, id: 'video' })).toBe(true);
    expect(await usageAfter(HOUR_MS)).toEqual([54, 0]);
    expect(charges).toEqual([
      [45, 0],
      [9, HOUR_MS],
    ]);
  });

  const raiseFormat = (data: string) => {
    if (!isRedis) return data.replace('[1,', '[2,');
    const bytes = Buffer.from(data, 'base64');
    return bytes.fill(2, bytes.length - 1).toString('base64');
  };
  const cutShort = (data: string) =>
    isRedis
      ? Buffer.from(data, 'base64').subarray(8).toString('base64')
      : data.replace(/,\d+]/, ']');

  it.each([raiseFormat, cutShort])(
    'fails only the calls on a book that is unreadable, until a reset: $name',
    async (damage) => {
      const book = Object.keys(JSON.parse(readFileSync(file, 'utf8')))
        .find(isTicket)!
        .slice(0, -23);
      const { limiter, dump } = await startOnFixture((key, data) =>
        key === book ? damage(data) : data,
      );
      const before = await dump();
      const calls = ['ann', 'bob'].map((who) => limiter.peek('plan', who).catch((error) => error));
      expect(await Promise.all(calls)).toMatchObject([{ status: 503 }, { allowed: true }]);
      await expect(limiter.recordUsage('plan', 'ann', { cost: 1 })).rejects.toThrow('unavailable');
      expect(await dump()).toEqual(before);
      await limiter.reset('plan', 'ann', { only: ['budget'] });
      expect(await limiter.consume('plan', 'ann')).toMatchObject({ remaining: 999 });
    },
  );

  it.each([raiseFormat, cutShort])(
    'fails only the id of a ticket that is unreadable: $name',
    async (damage) => {
      const { limiter } = await startOnFixture((key, data) =>
        isTicket(key) ? damage(data) : data,
      );
      const settles = ['video', 'new'].map((id) =>
        limiter.settle('plan', 'ann', { cost: 1, id }).catch(({ status }) => status),
      );
      expect(await Promise.all(settles)).toEqual([503, true]);
      expect(await limiter.usage('plan', 'ann')).toMatchObject([{ used: 169, held: 123 }]);
    },
  );
});
