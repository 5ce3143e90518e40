import { Controller, Get } from '@nestjs/common';
import { MemoryStore, type Policy, RateLimit, type RateLimitOptions } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { fakeClock, startApp, startService, statuses } from '../support/app.js';
import { ALGORITHMS } from '../support/model.js';
import { LONGEST_WINDOW_MS, MAX_LIMIT } from '../support/workload/scales.js';
import { ALL_SERVERS, describeEveryClient, storeOptions } from './support/backends.js';
import { holdsContract } from './support/holds-contract.js';
import { moneyContract } from './support/money-contract.js';

const ODD_TEXTS = [
  '__proto__',
  'constructor',
  `'; DROP TABLE rate_limits; --`,
  '"',
  '\\',
  'a\r\nFLUSHALL\r\n',
  '{a}',
  '{a}b',
  '}{',
  'a',
  'A',
  'a:pages',
  'a\0',
  'a\0b',
  '\u00e9',
  'e\u0301',
  '\ud800',
  '\udc00',
  '\ufffd',
  'ключ 鍵 🔑',
];

/** What every store must do. */
function contract(optionsOf: () => Promise<RateLimitOptions>) {
  const start = async (policy: Policy) => {
    const clock = fakeClock();
    const { factory } = await startService({ ...(await optionsOf()), clock: clock.read });
    const limiter = factory.create('api', policy);
    const left = async (caller = 'ann') => (await limiter.peek(caller)).remaining;
    return { clock, factory, limiter, left };
  };
  const perSecond = { key: 'user', limit: 100, window: '1s' } as const;

  it('refills each key of a bucket at its own limit, and refunds by the rate of the time', async () => {
    const bucket = { ...perSecond, algorithm: 'token-bucket' } as const;
    const { limiter: large, factory, clock } = await start(bucket);
    const small = factory.create('api', { ...bucket, limit: 10 });
    await large.consume('bob', { cost: 100 });
    await small.consume('cy', { cost: 10 });
    const reservation = await large.reserve('ann', { cost: 100 });
    clock.now = 500;
    expect((await small.peek('cy')).remaining).toBe(5);

    clock.now = 990;
    await small.consume('ann', { cost: 9 });
    await reservation.cancel();
    expect((await small.peek('ann')).remaining).toBe(1);
  });

  it('settles after an extension that is still under way, and refunds the newest charge', async () => {
    const { limiter, clock, left } = await start(perSecond);
    const reservation = await limiter.reserve('ann', { cost: 40 });
    clock.now = 500;
    await Promise.all([reservation.extend(30), reservation.settle(50)]);
    expect(await left()).toBe(50);
    clock.now = 1000;
    expect(await left()).toBe(90);
  });

  describe.each(ALGORITHMS)('%s', (algorithm) => {
    it('charges what fits, nothing for a refusal, and tells the true wait', async () => {
      const { limiter, clock } = await start({ ...perSecond, algorithm });
      const consume = (cost: number) => limiter.tryConsume('ann', { cost });
      expect(await consume(99)).toMatchObject({ allowed: true, remaining: 1, degraded: false });
      expect(await consume(2)).toMatchObject({ code: 'RATE_LIMITED', remaining: 1 });
      expect(await consume(101)).toMatchObject({ code: 'COST_EXCEEDS_LIMIT' });
      expect(await consume(1)).toMatchObject({ allowed: true, remaining: 0 });

      const { retryAfterMs } = await consume(30);
      expect(retryAfterMs).toBe(algorithm === 'token-bucket' ? 300 : 1000);
      clock.now = retryAfterMs - 1;
      expect(await consume(30)).toMatchObject({ allowed: false, retryAfterMs: 1 });
      clock.now++;
      expect(await consume(30)).toMatchObject({ allowed: true });
    });

    it('is exact at the largest limit over 366 days', async () => {
      const policy = { key: 'user', limit: MAX_LIMIT, window: '366d', algorithm } as const;
      const { limiter, clock, left } = await start(policy);
      await limiter.consume('ann', { cost: MAX_LIMIT - 1 });
      expect(await left()).toBe(1);
      expect(await limiter.consume('ann')).toMatchObject({ resetMs: LONGEST_WINDOW_MS });
      clock.now = LONGEST_WINDOW_MS - 1;
      const refilled = (BigInt(MAX_LIMIT) * BigInt(clock.now)) / BigInt(LONGEST_WINDOW_MS);
      expect(await left()).toBe(algorithm === 'token-bucket' ? Number(refilled) : 0);
      clock.now++;
      expect(await left()).toBe(MAX_LIMIT);
    });

    it('settles, extends and cancels, and refunds nothing to a later window', async () => {
      const { limiter, clock, left } = await start({ ...perSecond, algorithm });
      const first = await limiter.reserve('ann', { cost: 40 });
      const second = await limiter.reserve('ann', { cost: 40 });
      expect(await first.extend(21)).toMatchObject({ allowed: false });
      expect(await first.extend(20)).toMatchObject({ allowed: true, remaining: 0 });
      await first.settle(10);
      expect(await left()).toBe(50);
      await (await limiter.reserve('ann', { cost: 50 })).cancel();
      expect(await left()).toBe(50);

      clock.now = 1000;
      const third = await limiter.reserve('ann', { cost: 70 });
      await second.cancel();
      expect(await left()).toBe(30);
      await third.settle(130);
      expect(await limiter.peek('ann')).toMatchObject({ allowed: false, remaining: 0 });
    });
  });

  it('decides a burst in order, on all of its limits or none', async () => {
    const { limiter } = await start([
      { ...perSecond, limit: 5 },
      { ...perSecond, window: '1m' },
    ]);
    const burst = await Promise.all(Array.from({ length: 200 }, () => limiter.tryConsume('ann')));
    expect(burst.map(({ allowed }) => allowed)).toEqual(burst.map((_, index) => index < 5));
    expect((await limiter.peek('ann')).limits.map(({ remaining }) => remaining)).toEqual([0, 95]);
  });

  it('charges neither a user nor their organisation when one of them refuses', async () => {
    const { limiter } = await start([
      { ...perSecond, limit: 2 },
      { ...perSecond, limit: 3, key: ({ user }) => user.organisation },
    ]);
    const outcomes: unknown[] = [];
    for (const id of ['ann', 'ann', 'ann', 'bob', 'bob']) {
      const { allowed, limits, degraded } = await limiter.tryConsume({
        user: { id, organisation: 'acme' },
      });
      outcomes.push([allowed, ...limits.map(({ remaining }) => remaining), degraded]);
    }
    expect(outcomes).toEqual([
      [true, 1, 2, false],
      [true, 0, 1, false],
      [false, 0, 1, false],
      [true, 1, 0, false],
      [false, 1, 0, false],
    ]);
  });

  it('blocks, never shortens a block, and lifts it on reset', async () => {
    const { limiter, clock, left } = await start({ ...perSecond, limit: 1, blockFor: '1m' });
    await limiter.consume('ann');
    expect(await limiter.tryConsume('ann')).toMatchObject({ retryAfterMs: 60_000 });
    clock.now = 10_000;
    await limiter.block('ann', '1s');
    expect(await limiter.tryConsume('ann')).toMatchObject({ retryAfterMs: 50_000 });
    await limiter.reset('ann');
    expect(await left()).toBe(1);
  });

  it('keeps what was used when the limit changes', async () => {
    const { limiter, factory } = await start({ ...perSecond, limit: 5 });
    await limiter.consume('ann', { cost: 5 });
    const raised = factory.create('api', { ...perSecond, limit: 20 });
    expect(await raised.peek('ann')).toMatchObject({ remaining: 15 });
  });

  it('does not refund what a bucket refilled at an earlier, faster rate', async () => {
    const bucket = { ...perSecond, algorithm: 'token-bucket' } as const;
    const { limiter, factory, clock, left } = await start(bucket);
    const held = await factory
      .create('api', { ...bucket, limit: 1000 })
      .reserve('ann', { cost: 80 });
    clock.now = 50;
    await limiter.consume('ann', { cost: 60 });
    await held.cancel();
    expect(await left()).toBe(40);
  });

  it('holds a slot until its reservation ends', async () => {
    const { limiter } = await start({ key: 'user', concurrency: 1 });
    const held = await limiter.reserve('ann');
    await expect(limiter.reserve('ann')).rejects.toMatchObject({
      decision: { retryAfterMs: 1000 },
    });
    await held.settle(1);
    expect((await limiter.reserve('ann')).decision.allowed).toBe(true);
  });

  it('gives every odd key, policy name and limit name a budget of its own', async () => {
    const { factory } = await start(perSecond);
    const once = { ...perSecond, limit: 1 };
    const calls = [
      ...[...ODD_TEXTS, 'x'.repeat(1e6), 'x'.repeat(1e6 + 1)].map(
        (text) => () => factory.create('keys', once).tryConsume(text),
      ),
      ...ODD_TEXTS.flatMap((text) => [
        () => factory.create(text, once).tryConsume('ann'),
        () => factory.create('names', { ...once, name: text }).tryConsume('ann'),
      ]),
    ];
    for (const allowed of [true, false]) {
      const decisions = await Promise.all(calls.map((call) => call()));
      expect(decisions).toMatchObject(calls.map(() => ({ allowed, degraded: false })));
    }
  });

  it("limits a route by the store's own clock", async () => {
    @Controller()
    class Limited {
      @Get()
      @RateLimit({ limit: 2, window: '1h' })
      get() {}
    }
    const { get } = await startApp({ controllers: [Limited], options: await optionsOf() });
    expect(await statuses(3, () => get('/'))).toEqual([200, 200, 429]);
  });

  moneyContract(optionsOf);
}

describe('in memory', () => {
  contract(async () => ({ store: new MemoryStore() }));
});

describeEveryClient(ALL_SERVERS, ({ target }) => {
  const optionsOf = async () => (await storeOptions(target())).options;
  contract(optionsOf);
  holdsContract(optionsOf);
});
