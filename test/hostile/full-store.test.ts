import { MemoryStore } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { fakeClock, startService } from '../support/app.js';
import { ALGORITHMS } from '../support/model.js';

describe.each(ALGORITHMS)('a full memory store, on %s', (algorithm) => {
  async function start(maxKeys: number) {
    const clock = fakeClock();
    const limit = { algorithm, limit: 1000, window: '1h' };
    const store = new MemoryStore({ maxKeys });
    const policies = { a: limit, b: limit, small: { ...limit, limit: 2 } };
    const { limiter, logs } = await startService({ store, policies, clock: clock.read });
    const spend = (policy: string, key: string, cost: number) =>
      limiter.consume(policy, key, { cost });
    const flood = async (count: number, cost: number) => {
      for (let key = 0; key < count; key++) await spend('b', `flood ${cost} ${key}`, cost);
    };
    const left = async (policy: string, key: string) => (await limiter.peek(policy, key)).remaining;
    return { limiter, logs, clock, store, spend, flood, left };
  }

  it('keeps every limited key through a flood that has used less, and says so once', async () => {
    const { spend, flood, left, logs } = await start(100);
    const keys = Array.from({ length: 99 }, (_, key) => `limited ${key}`);
    for (const key of keys) await spend('a', key, 1).then(() => spend('a', key, 999));
    await flood(5000, 999);
    expect(await Promise.all(keys.map((key) => left('a', key)))).toEqual(keys.map(() => 0));
    expect(await left('b', 'flood 999 4998')).toBe(1000);
    expect(logs.warn).toEqual([expect.stringContaining('maxKeys')]);
  });

  it('goes by the share of a limit, and not by the amount', async () => {
    const { spend, flood, left } = await start(10);
    await spend('small', 'half', 1);
    await spend('a', 'little', 2);
    await flood(100, 3);
    expect([await left('small', 'half'), await left('a', 'little')]).toEqual([1, 1000]);
  });

  it('forgets a blocked key last', async () => {
    const { limiter, flood } = await start(10);
    await limiter.block('a', 'blocked', '1h');
    await flood(100, 1000);
    expect((await limiter.peek('a', 'blocked')).allowed).toBe(false);
  });

  it('counts a new caller even when all the others have used more', async () => {
    const { spend, flood, left } = await start(10);
    await flood(100, 1000);
    await spend('a', 'new', 1);
    await spend('a', 'new', 1);
    expect(await left('a', 'new')).toBe(998);
  });

  it('makes room from expired keys before live ones', async () => {
    const { spend, flood, left, clock } = await start(100);
    await flood(100, 1000);
    clock.now = 3_600_000;
    const keys = Array.from({ length: 90 }, (_, key) => `live ${key}`);
    for (const key of keys) await spend('a', key, 1);
    expect(await Promise.all(keys.map((key) => left('a', key)))).toEqual(keys.map(() => 999));
  });

  it('is emptied by clear()', async () => {
    const { spend, left, store, limiter } = await start(10);
    const reservation = await limiter.reserve('a', 'key', { cost: 600 });
    store.clear();
    await spend('a', 'key', 100);
    await reservation.cancel();
    expect(await left('a', 'key')).toBe(900);
  });
});

it.each([{ maxKeys: 0 }, { maxKeys: 'many' }, { max: 5 }])('refuses the options %j', (options) => {
  expect(() => new MemoryStore(options)).toThrow(/maxKeys/);
});
