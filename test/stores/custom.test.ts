import { setTimeout as sleep } from 'node:timers/promises';
import { CustomStore, type RecordWrite } from 'nestjs-token-limiter';
import { checkBackend } from 'nestjs-token-limiter/testing';
import pg from 'pg';
import ts from 'typescript';
import { describe, expect, it, onTestFinished } from 'vitest';
import { fakeClock, startService } from '../support/app.js';
import { DISORDER, WINDOWS } from '../support/workload/features.js';
import { generateScenarios } from '../support/workload/generate.js';
import { expectSamePlay } from '../support/workload/play.js';
import { startStage } from '../support/workload/stage.js';
import { describeServers } from './support/backends.js';
import { fromManual } from './support/databases.js';
import { POLICY } from './support/faults.js';
import { MapBackend } from './support/map-backend.js';
import { fillLog, SECRET } from './support/workload.js';

const policies = { api: POLICY };
// oxlint-disable-next-line typescript/unbound-method -- each use names its `this`
const { commit, update } = MapBackend.prototype;
const brokenBy = (changes: Partial<MapBackend>) => Object.assign(new MapBackend(), changes);

describe('checkBackend', () => {
  it('passes a sound backend, and leaves nothing behind', async () => {
    const backend = new MapBackend();
    await checkBackend(backend);
    expect(backend.records.size).toBe(0);
  });

  it.each<[string, Partial<MapBackend> & ThisType<MapBackend>, string]>([
    [
      'loses a race',
      {
        commit(writes) {
          return commit.call(this, writes, () => false);
        },
      },
      'no writer may come between',
    ],
    [
      'loses the race for a new record',
      {
        async update(keys, decide) {
          const absent = keys.filter((key) => !this.records.has(key));
          return update.call(
            this,
            keys.filter((key) => !absent.includes(key)),
            decide,
          );
        },
      },
      'no writer may come between',
    ],
    [
      'writes half a batch before it meets a conflict',
      {
        commit(writes, hasChanged) {
          return writes.every((write) => commit.call(this, [write], hasChanged));
        },
      },
      'returns false must write nothing',
    ],
    [
      'writes only the start of a large batch',
      {
        commit(writes, hasChanged) {
          return commit.call(this, writes.slice(0, 100), hasChanged);
        },
      },
      'even some hundreds',
    ],
    ['never expires', { isDue: () => false }, 'must delete the records that have expired'],
    [
      'expires what never should',
      { isDue: ({ expiresAt }: RecordWrite, now: number) => Number(expiresAt) < now },
      'expires later or never',
    ],
    ['counts in seconds', { now: () => Math.floor(Date.now() / 1000) }, 'Unix milliseconds'],
    [
      'ignores the case of keys',
      {
        commit(writes, hasChanged) {
          const folded = writes.map((write) => ({ ...write, key: write.key.toLowerCase() }));
          return commit.call(this, folded, hasChanged);
        },
      },
      'differ only in case',
    ],
  ])('catches one that %s', async (_, changes, rule) => {
    await expect(checkBackend(brokenBy(changes))).rejects.toThrow(rule);
  });
});

describe('CustomStore', () => {
  it.each([undefined, {}, { update() {} }])('refuses what is not a backend (%#)', (backend) => {
    expect(() => new CustomStore(backend as any)).toThrow('update and deleteExpired');
  });

  it.each<Partial<MapBackend>>([
    { commit: () => undefined as any },
    { update: async () => true },
    { now: () => new Date() as any },
  ])('stops start-up for a backend that answers wrongly (%#)', async (changes) => {
    const store = new CustomStore(brokenBy(changes));
    await expect(startService({ store })).rejects.toThrow('checkBackend');
  });

  it('lets a slow process through on a key that quick ones never leave alone', async () => {
    const records = new Map();
    const api = { key: 'global', limit: 1e6, window: '1h' } as const;
    const start = async (delayMs: number) => {
      const store = new CustomStore(new MapBackend(records, delayMs));
      return (await startService({ store, policies: { api } })).limiter;
    };
    const [slow, ...quick] = await Promise.all([40, 0, 0].map(start));
    let [calls, isDone] = [0, false];
    const hogs = quick.map(async (limiter) => {
      for (; !isDone; calls++) await limiter.consume('api');
    });
    try {
      for (let call = 0; call < 5; call++, calls++) {
        expect(await slow.consume('api')).toMatchObject({ degraded: false });
      }
    } finally {
      isDone = true;
      await Promise.all(hogs);
    }
    expect(calls).toBeGreaterThan(10);
    expect(await slow.peek('api')).toMatchObject({ remaining: 1e6 - calls });
  });

  it('does not take a batch that waits for a lock for an outage', async () => {
    const backend = new MapBackend();
    const store = new CustomStore(backend);
    const { limiter } = await startService({ store, policies, storeTimeout: '300ms' });
    backend.update = async (keys, decide) => {
      if (keys.length > 0) await sleep(900);
      return update.call(backend, keys, decide);
    };
    expect(await limiter.consume('api', 'ann')).toMatchObject({ degraded: false });
  });

  it('deletes a few pages of a long log that is reset, and leaves the rest to expire', async () => {
    const [backend, clock] = [new MapBackend(), fakeClock()];
    backend.update = async (keys, decide) => {
      const found = keys.flatMap((key) => backend.records.get(key) ?? []);
      const writes = decide(new Map(found.map(({ key, data }) => [key, data!])), Date.now());
      return backend.commit(writes, () => false);
    };
    const { factory } = await startService({ store: new CustomStore(backend), clock: clock.read });
    const limiter = factory.create('api', { key: 'user', limit: 9000, window: '1h' });
    await fillLog(limiter, clock, 5000);
    const before = backend.records.size;
    await limiter.reset(SECRET);
    expect(before - backend.records.size).toBeLessThan(70);

    // A new log grows over the old one's pages, and reads none of them.
    for (let call = 0; call < 3000; call++, clock.now++) await limiter.consume(SECRET, { cost: 2 });
    clock.now += 3_600_000 - 100;
    expect(await limiter.peek(SECRET)).toMatchObject({ remaining: 9000 - 2 * 99 });
    await backend.deleteExpired(Date.now() + 3 * 3_600_000, Infinity);
    expect(backend.records.size).toBe(0);
  });
});

describeServers(['PostgreSQL'], (backend) => {
  it("runs the manual's backend, which has under 60 lines and keeps the contract", async () => {
    const source = fromManual('custom-backends.md', 'An example', 'ts');
    expect(source.split('\n').length).toBeLessThan(60);
    const script = ts.transpile(source, {
      target: ts.ScriptTarget.ES2023,
      module: ts.ModuleKind.ESNext,
    });
    const { SCHEMA, SqlBackend } = await import(
      `data:text/javascript,${encodeURIComponent(script)}`
    );
    const pool = new pg.Pool({ connectionString: backend.server.url });
    onTestFinished(() => pool.end());
    await pool.query(SCHEMA);
    await checkBackend(new SqlBackend(pool));

    await expectSamePlay('policy', generateScenarios(1, 5, [...WINDOWS, ...DISORDER]), {
      reference: await startStage({}),
      tested: await startStage({
        store: new CustomStore(new SqlBackend(pool)),
        storeTimeout: '20s',
      }),
    });
  });
});
