import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { MemoryStore } from 'nestjs-token-limiter';
import { checkBackend } from 'nestjs-token-limiter/testing';
import { describe, expect, it } from 'vitest';
import { fakeClock, startService } from '../support/app.js';
import { ALGORITHMS } from '../support/model.js';
import { DATABASES, describeServers, startOn } from './support/backends.js';
import { backendOf, recordsOf, type StoredRecord } from './support/databases.js';
import { POLICY } from './support/faults.js';
import { fillLog, SECRET, useEverything } from './support/workload.js';

/** What holds for every database under the records layer. */

const policies = { api: POLICY };
const HOUR_MS = 3_600_000;
const UNAVAILABLE = { status: 503 };

describeServers(DATABASES, (backend) => {
  const { kind, target } = backend;
  const start = async (more?: object) => {
    const [where, clock] = [target(), fakeClock()];
    const app = await startOn(where, { policies, clock: clock.read, ...more });
    return { ...app, where, clock, records: recordsOf(backend, where) };
  };

  it('keeps no caller or policy readable', async () => {
    const { factory, clock, records } = await start();
    expect(await useEverything(factory, clock)).toEqual({ degraded: false });
    expect((await records.all()).length).toBeGreaterThan(5);
    expect(JSON.stringify(await records.all())).not.toContain('secret');
  });

  it('creates its table when eight apps start together, and again after it was dropped', async () => {
    const where = target();
    const apps = await Promise.all(Array.from({ length: 8 }, () => startOn(where, { policies })));
    const decisions = await Promise.all(apps.map(({ limiter }) => limiter.consume('api', 'ann')));
    expect(new Set(decisions.map(({ remaining }) => remaining)).size).toBe(8);
    await recordsOf(backend, where).drop();
    expect(await apps[0].limiter.consume('api', 'ann')).toMatchObject({ remaining: 9 });
    expect(apps.flatMap(({ changes }) => changes)).toEqual([]);
  });

  it.each(['Mixed Case', 'x"; DROP TABLE y; --\'`', 'select', 'a?b :c', '鍵'.repeat(21)])(
    'takes the name %j as it is written',
    async (space) => {
      const { limiter } = await startOn(target({ space }), { policies });
      await limiter.consume('api', 'ann');
      expect(await limiter.consume('api', 'ann')).toMatchObject({ remaining: 8, degraded: false });
    },
  );

  it.each([
    ['is cut short', '[1,17'],
    ['is empty', ''],
    ['has spaces', '[1, 2, 3] x'],
    ['has a later format', '[99,"new"]'],
  ])('fails only the calls on a record that %s, until it is reset', async (_, data) => {
    const { limiter, records, states } = await start();
    await limiter.consume('api', 'ann');
    const [{ key }] = await records.all();
    await records.setData(key, data);
    const outcomes = await Promise.allSettled(
      ['bob', 'ann', 'bob', 'ann'].map((caller) => limiter.tryConsume('api', caller)),
    );
    expect(outcomes).toMatchObject([
      { value: { remaining: 9, degraded: false } },
      { reason: UNAVAILABLE },
      { value: { remaining: 8, degraded: false } },
      { reason: UNAVAILABLE },
    ]);
    expect(await records.all()).toContainEqual(expect.objectContaining({ key, data }));
    await limiter.reset('api', 'ann');
    expect(await limiter.consume('api', 'ann')).toMatchObject({ remaining: 9, degraded: false });
    expect(states()).toEqual([]);
  });

  it('charges no limit of a call that meets a damaged page halfway', async () => {
    const { factory, clock, records } = await start();
    const limiter = factory.create('api', [
      { key: 'global', limit: 1000, window: '1d', algorithm: 'fixed-window' },
      { key: 'user', limit: 100, window: '1h' },
    ]);
    await fillLog(limiter, clock, 40);
    await records.setData((await records.all()).find(({ key }) => key.endsWith('/1'))!.key, '[1]');
    clock.now = HOUR_MS + 10;
    const calls = ['bob', SECRET, 'cy'].map((caller) => limiter.consume(caller));
    expect(await Promise.allSettled(calls)).toMatchObject([
      { value: { limits: [{ remaining: 1000 - 41 }, { remaining: 99 }] } },
      { reason: UNAVAILABLE },
      { value: { limits: [{ remaining: 1000 - 42 }, { remaining: 99 }] } },
    ]);
    await limiter.reset(SECRET);
    expect((await limiter.consume(SECRET)).limits).toMatchObject([
      { remaining: 1000 - 43 },
      { remaining: 99 },
    ]);
  });

  it('clears expired keys with their pages, and spares live ones and a lifetime quota', async () => {
    const lifetime = { key: 'user', limit: 5, period: 'lifetime' } as const;
    const { factory, limiter, clock, records } = await start({ policies: { lifetime } });
    const hourly = factory.create('api', { key: 'user', limit: 100, window: '1h' });
    await fillLog(hourly, clock, 70);
    await Promise.all(Array.from({ length: 700 }, (_, caller) => hourly.consume(caller)));
    await limiter.consume('lifetime', 'ann');
    await records.age(1000 * 24 * HOUR_MS);
    await hourly.consume('live');

    await expect.poll(async () => (await records.all()).length).toBe(2);
    expect(await records.all()).toContainEqual(expect.objectContaining({ expiresAt: null }));
    expect(await hourly.peek('live')).toMatchObject({ remaining: 99 });
    expect(await limiter.peek('lifetime', 'ann')).toMatchObject({ remaining: 4 });
  });

  it.each([0, 1])(
    'admits exactly the limit when six apps race on shared keys (%#)',
    async (extra) => {
      const where = target();
      const api = [
        { key: 'user', limit: 20, window: '1h' },
        ...(extra ? [{ key: 'global', limit: 150, window: '1h' } as const] : []),
      ] as const;
      const apps = await Promise.all(
        Array.from({ length: 6 }, () => startOn(where, { policies: { api } })),
      );
      const hammer = async ({ limiter }: (typeof apps)[number], index: number) => {
        const decisions = [];
        for (let round = 0; round < 20; round++) {
          const callers = [0, 3, 7].map((step) => (round + index + step) % 10);
          decisions.push(
            ...(await Promise.all(callers.map((id) => limiter.tryConsume('api', id)))),
          );
        }
        return decisions;
      };
      const decisions = (await Promise.all(apps.map(hammer))).flat();
      expect(decisions.filter(({ degraded }) => degraded)).toEqual([]);
      expect(decisions.filter(({ allowed }) => allowed)).toHaveLength(extra ? 150 : 200);
    },
  );

  if (kind === 'PostgreSQL') return;

  it('keeps the contract of a backend', async () => {
    const { client, where } = await start();
    await expect(checkBackend(backendOf(kind, client, where.space))).resolves.toBeUndefined();
  });

  /** A fixture holds what a release stored for `history`. Neither may change once it is out. */
  describe('stored format 1', () => {
    const START = 1_800_000_000_000;
    const format = { SQLite: 'sqlite', MongoDB: 'mongodb' }[kind as string] ?? 'mysql';
    const file = new URL(`fixtures/${format}-1.json`, import.meta.url);
    const common = { key: 'user', limit: 9000 } as const;
    const fixture = [
      ...ALGORITHMS.map((name) => ({ ...common, window: '1h', algorithm: name, name }) as const),
      { ...common, period: 'month' },
      { ...common, period: 'lifetime' },
    ] as const;
    type App = Pick<Awaited<ReturnType<typeof start>>, 'limiter' | 'clock'>;

    async function history({ limiter, clock }: App) {
      for (let call = 0; call < 100; call++) {
        clock.now = START + call * 7;
        await limiter.consume('fixture', 'ann', { cost: 1 + (call % 5) });
      }
      await (await limiter.reserve('fixture', 'bob', { cost: 800 })).settle(70);
      await limiter.block('fixture', 'ключ', '2h');
    }

    async function future({ limiter, clock }: App) {
      const seen = [];
      for (const sinceStart of [9000, HOUR_MS + 300, 3 * HOUR_MS, 1000 * HOUR_MS]) {
        clock.now = START + sinceStart;
        for (const caller of ['ann', 'bob', 'ключ']) {
          seen.push(await limiter.peek('fixture', caller, { cost: 8900 }));
          seen.push(await limiter.tryConsume('fixture', caller, { cost: 40 }));
        }
      }
      return seen;
    }

    it('is carried on from', async () => {
      if (process.env.WRITE_MISSING_FIXTURES && !existsSync(file)) {
        const app = await start({ policies: { fixture } });
        await history(app);
        writeFileSync(file, JSON.stringify(await app.records.all(), null, 2) + '\n');
      }
      const clock = fakeClock();
      const memory = await startService({
        policies: { fixture },
        clock: clock.read,
        store: new MemoryStore(),
      });
      await history({ ...memory, clock });

      const app = await start({ policies: { fixture } });
      // The records would have expired long ago.
      const stored: StoredRecord[] = JSON.parse(readFileSync(file, 'utf8'));
      for (const record of stored) record.expiresAt &&= record.expiresAt * 100;
      const rows = stored.map(({ key, expiresAt, data }) => `('${key}', ${expiresAt}, '${data}'`);
      if (format === 'mongodb') {
        const documents = stored.map(({ key, ...fields }) => ({ _id: key, ...fields }));
        await app.records.mongo((collection) => collection.insertMany(documents));
      } else {
        const [columns, end] =
          format === 'mysql'
            ? ['id, expires_at, data, version', ', 7)']
            : ['key, expires_at, data', ')'];
        const values = rows.map((row) => row + end).join();
        await app.records.sql(`INSERT INTO ${app.where.space} (${columns}) VALUES ${values}`);
      }
      expect(await future(app)).toEqual(await future({ ...memory, clock }));
    });
  });
});
