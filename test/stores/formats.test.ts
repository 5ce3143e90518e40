import { readFileSync } from 'node:fs';
import { type LimiterFactory, MemoryStore } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { fakeClock, startService } from '../support/app.js';
import { ALGORITHMS } from '../support/model.js';
import { describeServers, startOn } from './support/backends.js';

/**
 * The fixtures hold what the first release stored for `history`. Every later release must open
 * them, so neither they nor `history` may change. A new format gets fixtures of its own: what
 * `dump` gives after `history`.
 */

const START = 1_800_000_000_000;
const HOUR_MS = 3_600_000;
const CALLERS = ['ann', 'bob', 'ключ'];

type Service = Awaited<ReturnType<typeof startService>>;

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

/** The same for the kinds of record that came with quotas and corrections by hand. */
const plansOf = (
  factory: LimiterFactory,
  timeZone = 'Pacific/Kiritimati',
  alertAt = [0.2, 0.5],
) => {
  const common = { key: 'user', limit: 1000 } as const;
  const anchor = '2026-10-31T09:00:00Z';
  return factory.create('plans', [
    ...(['day', 'week', 'year'] as const).map((every) => ({
      ...common,
      period: { every, timeZone },
    })),
    { ...common, period: { every: 'month', timeZone, anchor }, alertAt },
    { ...common, period: 'lifetime' },
    { ...common, window: '1d', algorithm: 'fixed-window' },
  ]);
};

async function quotaHistory(factory: LimiterFactory, clock: { now: number }) {
  const limiter = plansOf(factory);
  clock.now = START + 3 * HOUR_MS;
  await limiter.recordUsage('ann', { cost: 300, id: 'job-1' });
  // In 0.2.0 these were two reservations, one open and one cancelled, which it stored as use.
  await plansOf(factory, undefined, []).recordUsage('bob', { cost: 500 });
  await limiter.recordUsage('ключ', { cost: 1 });
  await limiter.refund('ключ', { cost: 1 });
  await limiter.refund('bob', { cost: 120, id: 'ticket-1' });
}

async function quotaFuture({ factory, limiter: service }: Service, clock: { now: number }) {
  const limiter = plansOf(factory, 'Pacific/Pago_Pago');
  const seen: unknown[] = [];
  service.events$.subscribe(
    (event) => event.type === 'alert' && seen.push([event.key, event.share]),
  );
  for (const hours of [4, 30, 60, 200, 500, 9000]) {
    clock.now = START + hours * HOUR_MS;
    seen.push(await limiter.recordUsage('ann', { cost: 300, id: 'job-1' }));
    seen.push(await limiter.refund('bob', { cost: 120, id: 'ticket-1' }));
    for (const caller of CALLERS) seen.push(await limiter.tryConsume(caller, { cost: 110 }));
  }
  return seen;
}

const REDIS = {
  name: 'redis',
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
  name: 'postgres',
  dump: async (pool: any) =>
    (await pool.query(`SELECT * FROM rate_limits WHERE key <> 'check' ORDER BY key, page`)).rows,
  async restore(pool: any, rows: unknown[]) {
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
    const startOnFixture = async (fixture = '1') => {
      const file = new URL(`fixtures/${format.name}-${fixture}.json`, import.meta.url);
      const clock = fakeClock(START);
      const app = await startOn(target({ space: undefined }), { clock: clock.read });
      await app.limiter.health();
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

    it('carries on from the quotas, alerts, ids and credits of stored format 1', async () => {
      const clock = fakeClock(START);
      const options = { clock: clock.read, store: new MemoryStore() };
      await quotaHistory((await startService(options)).factory, clock);
      // A new app, as on the fixture.
      const expected = await quotaFuture(await startService(options), clock);
      const app = await startOnFixture('1-quotas');
      expect(await quotaFuture(app, app.clock)).toEqual(expected);
    });

    it('says so, and changes nothing, when a key has a later format', async () => {
      const { factory, client, logs } = await startOnFixture();
      await format.raiseFormat(client);
      const before = await format.dump(client);
      await expect(limiterOf(factory).consume('ann')).rejects.toMatchObject({ status: 503 });
      expect(logs.error).toEqual([expect.stringContaining('unknown stored format 2')]);
      expect(await format.dump(client)).toEqual(before);
    });

    describe.runIf(kind === 'Redis')('a key', () => {
      const ANN = 'rate-limit:{Px}Km4pclXXxBoiOYULnLzN';
      const [BUCKET, LOG, FIXED] = ['BddEoCpIMaB', 'F-KMjObz_CT', 'iWUEsjFD1cJ'].map(
        (budget) => `${ANN}:${budget}`,
      );
      const cut = (key: string, from: number, to?: number) => async (client: any) =>
        client.set(key, (await client.getBuffer(key)).subarray(from, to));
      const retype = (key: string) => (client: any) =>
        client.multi().del(key).rpush(key, 'x').exec();

      it.each([
        ['a fixed window cut at its end', cut(FIXED, 0, -1)],
        ['a fixed window cut at its start', cut(FIXED, 8)],
        ['a bucket cut at its start', cut(BUCKET, 1)],
        ['a log that lost an entry', cut(LOG, 16)],
        ['an empty string', cut(LOG, 0, 0)],
        ['a list for a tally', retype(FIXED)],
        ['a list for pages', retype(`${LOG}:pages`)],
        ['a short page', (client: any) => client.hset(`${LOG}:pages`, -1, 'short')],
      ])('fails only its own calls, until a reset, if it is %s', async (_, damage) => {
        const { factory, client, clock } = await startOnFixture();
        const limiter = limiterOf(factory);
        await damage(client);
        const annsKeys = async () =>
          Promise.all([BUCKET, LOG, FIXED].map((key) => client.dumpBuffer(key)));
        const before = await annsKeys();
        // Some charges have expired, so the log's pages are read.
        clock.now += 3_601_000;
        const batch = ['cy', 'ann', 'cy', 'ann', 'cy'].map((caller) =>
          limiter.tryConsume(caller).then(
            ({ limits, degraded }) => degraded || limits[0].remaining,
            ({ status }) => status,
          ),
        );
        expect(await Promise.all(batch)).toEqual([8999, 503, 8998, 503, 8997]);
        expect(await annsKeys()).toEqual(before);
        await limiter.reset('ann');
        expect(await client.keys(`${ANN}*`)).toEqual([]);
        expect(await limiter.consume('ann')).toMatchObject({ degraded: false });
      });

      it('never expires for a lifetime quota, even one that began as a block', async () => {
        const { factory, client } = await startOn(target({ space: undefined }));
        const prepaid = { key: 'user', limit: 10, period: 'lifetime', name: 'prepaid' } as const;
        const limiter = factory.create('prepaid', prepaid);
        await limiter.block('ann', '1m', { only: ['prepaid'] });
        const [key] = await client.keys(`${ANN}*`);
        expect(await client.pttl(key)).toBeGreaterThan(0);
        for (let call = 0; call < 2; call++) {
          await limiter.recordUsage('ann', { cost: 1 });
          expect(await client.pttl(key)).toBe(-1);
        }
      });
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
      await expect(limiterOf(factory).consume('ann')).rejects.toMatchObject({ status: 503 });
      expect(logs.error).toEqual([expect.stringContaining('not in a stored format')]);
      expect(logs.error[0]).not.toContain("it's");
      expect(await format.dump(client)).toEqual(before);
    });
  },
  'test',
);
