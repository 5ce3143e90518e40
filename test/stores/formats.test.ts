import { readFileSync } from 'node:fs';
import type { LimiterFactory } from 'nestjs-token-limiter';
import { expect, it } from 'vitest';
import { fakeClock, startService } from '../support/app.js';
import { describeServers, startOn } from './support/backends.js';
import { ALGORITHMS } from './support/sequences.js';

/**
 * The fixtures hold what the first release stored for `history`. Every later release must open
 * them, so neither they nor `history` may change. A new format gets fixtures of its own: what
 * `dump` gives after `history`.
 */

const START = 1_800_000_000_000;
const CALLERS = ['ann', 'bob', 'ключ'];

const limiterOf = (factory: LimiterFactory) =>
  factory.create('fixture', [
    ...ALGORITHMS.map(
      (algorithm) =>
        ({ key: 'user', limit: 9000, window: '1h', algorithm, name: algorithm }) as const,
    ),
    { key: 'user', concurrency: 5, maxHold: '30s' },
  ]);

async function history(factory: LimiterFactory, clock: { now: number }) {
  const limiter = limiterOf(factory);
  for (let call = 0; call < 1100; call++) {
    clock.now = START + call * 7;
    await limiter.consume('ann', { cost: 1 + (call % 5) });
  }
  await limiter.reserve('bob', { cost: 500 });
  clock.now += 333;
  await (await limiter.reserve('bob', { cost: 800 })).settle(70);
  await limiter.block('ключ', '2h');
}

async function future(factory: LimiterFactory, clock: { now: number }) {
  const limiter = limiterOf(factory);
  const seen = [];
  for (const sinceStart of [9000, 40_000, 3_601_000, 3_607_000, 7_300_000]) {
    clock.now = START + sinceStart;
    for (const caller of CALLERS) {
      seen.push(await limiter.peek(caller, { cost: 7000 }));
      const held = await limiter.reserve(caller, { cost: 40 }).catch(() => undefined);
      await held?.settle(3);
      seen.push(await limiter.peek(caller));
    }
  }
  return seen;
}

const REDIS = {
  file: 'redis-1.json',
  async dump(client: any) {
    const keys: Record<string, unknown> = {};
    for (const key of (await client.keys('rate-limit:*')).sort()) {
      if (key.endsWith(':pages')) {
        const pages = Object.entries<Buffer>(await client.hgetallBuffer(key));
        keys[key] = Object.fromEntries(pages.map(([id, page]) => [id, page.toString('base64')]));
      } else if (!key.includes('}lane:'))
        keys[key] = (await client.getBuffer(key)).toString('base64');
    }
    return keys;
  },
  async restore(client: any, keys: Record<string, string | Record<string, string>>) {
    for (const [key, value] of Object.entries(keys)) {
      if (typeof value === 'string') await client.set(key, Buffer.from(value, 'base64'));
      else for (const id in value) await client.hset(key, id, Buffer.from(value[id], 'base64'));
    }
  },
  async raiseFormat(client: any) {
    for (const key of await client.keys('rate-limit:*')) {
      if (!key.endsWith(':pages'))
        await client.setrange(key, (await client.strlen(key)) - 1, '\x02');
    }
  },
};

const POSTGRES = {
  file: 'postgres-1.json',
  dump: async (pool: any) =>
    (await pool.query('SELECT * FROM rate_limits ORDER BY key, page')).rows,
  async restore(pool: any, rows: unknown[]) {
    await pool.query(`CREATE TABLE rate_limits (key text COLLATE "C", page bigint,
      expires_at bigint, data text NOT NULL, PRIMARY KEY (key, page))`);
    // The rows would have expired long ago.
    await pool.query(
      `INSERT INTO rate_limits SELECT key, page, expires_at * 100, data
       FROM json_populate_recordset(NULL::rate_limits, $1)`,
      [JSON.stringify(rows)],
    );
  },
  raiseFormat: (pool: any) =>
    pool.query(`UPDATE rate_limits SET data = '[2,"new"' || substr(data, 3) WHERE page = 0`),
};

describeServers(
  ['Redis', 'PostgreSQL'],
  ({ kind, target }) => {
    const format = kind === 'Redis' ? REDIS : POSTGRES;
    const file = new URL(`fixtures/${format.file}`, import.meta.url);
    const startOnFixture = async () => {
      const clock = fakeClock(START);
      const app = await startOn(target({ space: undefined }), { clock: clock.read });
      await format.restore(app.client, JSON.parse(readFileSync(file, 'utf8')));
      return { ...app, clock };
    };

    it('carries on from stored format 1', async () => {
      const clock = fakeClock(START);
      const memory = await startService({ clock: clock.read });
      await history(memory.factory, clock);
      const expected = await future(memory.factory, clock);
      const app = await startOnFixture();
      expect(await future(app.factory, app.clock)).toEqual(expected);
    });

    it('says so, and changes nothing, when a key has a later format', async () => {
      const { factory, client, logs } = await startOnFixture();
      await format.raiseFormat(client);
      const before = await format.dump(client);
      expect(await limiterOf(factory).consume('ann')).toMatchObject({ degraded: true });
      expect(logs.error).toEqual([expect.stringContaining('unknown stored format 2')]);
      expect(await format.dump(client)).toEqual(before);
    });

    if (kind !== 'PostgreSQL') return;

    it.each([
      ['a quoted field', `page = 0`, `regexp_replace(data, ',\\d+', ',"it''s"')`],
      ['a quoted item of a page', `page <> 0`, `regexp_replace(data, '\\d+', '"it''s"')`],
      ['too few fields', `page = 0`, `'[1,2,3]'`],
      ['a field too many', `page = 0`, `replace(data, ']', ',0]')`],
      [
        'a field too many for a fixed window',
        `page = 0`,
        `regexp_replace(data, '^(.(\\d+,){7}\\d+).$', '\\1,0]')`,
      ],
      ['a leading zero', `page = 0`, `regexp_replace(data, ',', ',0')`],
      ['a short page', `page <> 0`, `'[1,2]'`],
      ['spaces', `page = 0`, `data::jsonb::text`],
      ['no JSON', `page = 0`, `'it''s'`],
    ])('says so, and changes nothing, when a row has %s', async (_, rows, data) => {
      const { factory, client, logs, clock } = await startOnFixture();
      await client.query(`UPDATE rate_limits SET data = ${data} WHERE ${rows}`);
      const before = await format.dump(client);
      // Some charges have expired, so the log's pages are read.
      clock.now += 3_601_000;
      expect(await limiterOf(factory).consume('ann')).toMatchObject({ degraded: true });
      expect(logs.error).toEqual([expect.stringContaining('not in a stored format')]);
      expect(logs.error[0]).not.toContain("it's");
      expect(await format.dump(client)).toEqual(before);
    });
  },
  'test',
);
