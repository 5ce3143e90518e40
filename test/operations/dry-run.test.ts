import { Controller, Get, Post } from '@nestjs/common';
import { RateLimit, type RateLimitEvent, TokenCost } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { fakeClock, startApp, startService, statuses } from '../support/app.js';
import { gate, PATIENTLY } from '../transports/support/gate.js';
import { connectedRedis, hasRedis } from '../transports/support/redis.js';

const perMinute = (name: string, limit: number, more = {}) =>
  ({ name, limit, window: '1m', ...more }) as const;

function route(...policies: Parameters<typeof RateLimit>) {
  @Controller()
  class Items {
    @Get() @RateLimit(...policies) list() {}
    @Post() @RateLimit(...policies) @TokenCost(({ body }) => body.tokens) add() {}
  }
  return Items;
}

describe("the module's dry run", () => {
  it('admits everyone, and reports those that it would refuse', async () => {
    const { get, limiter } = await startApp({
      controllers: [route(perMinute('own', 2))],
      options: { dryRun: true, always: perMinute('all', 3) },
    });
    const events: RateLimitEvent[] = [];
    limiter.events$.subscribe((event) => events.push(event));
    expect(await statuses(3, () => get('/'))).toEqual([200, 200, 200]);
    expect(events).toMatchObject([
      {
        type: 'refused',
        dryRun: true,
        policy: 'Items.list',
        decision: { allowed: true, retryAfterMs: 0 },
      },
    ]);
    expect((await get('/')).headers).not.toHaveProperty('retry-after');
  });

  it('decides as the real limits would', async () => {
    const verdicts = async (dryRun: boolean) => {
      const clock = fakeClock();
      const policies = {
        plan: [
          perMinute('small', 10, { blockFor: '2m' }),
          perMinute('large', 25, { window: '1h' }),
        ],
      };
      const { limiter } = await startService({ dryRun, policies, clock: clock.read });
      const found = [];
      for (const cost of [6, 6, 1, 30, 4, 9, 9, 2, 7, 1]) {
        found.push((await limiter.tryConsume('plan', 'ann', { cost })).limits);
        clock.now += 45_000;
      }
      return found;
    };
    const real = await verdicts(false);
    expect(real.flat().filter(({ allowed }) => !allowed).length).toBeGreaterThan(2);
    expect(await verdicts(true)).toEqual(real);
  });

  it('lets consume and reserve through, without waiting', async () => {
    const { limiter } = await startService({
      dryRun: true,
      policies: { plan: perMinute('one', 1) },
    });
    await limiter.consume('plan', 'ann');
    const admitted = { allowed: true, limits: [{ allowed: false }] };
    expect(await limiter.consume('plan', 'ann', { maxWait: '1h' })).toMatchObject(admitted);
    expect((await limiter.reserve('plan', 'ann', { cost: 5 })).decision).toMatchObject(admitted);
  });

  it('lets requests past a full concurrency limit', async () => {
    const held = gate();
    @Controller()
    class Slow {
      @Get() @RateLimit({ concurrency: 1 }) get() {
        return held.wait();
      }
    }
    const { get } = await startApp({ controllers: [Slow], options: { dryRun: true } });
    const calls = Promise.all([get('/'), get('/')]);
    await expect.poll(() => held.arrived, PATIENTLY).toBe(2);
    held.open();
    expect((await calls).map(({ status }) => status)).toEqual([200, 200]);
  });

  it('admits requests whose cost is bad, and logs that once', async () => {
    const { post, logs } = await startApp({
      controllers: [route(perMinute('own', 2))],
      options: { dryRun: true },
    });
    expect(await statuses(2, () => post('/', { body: { tokens: 'many' } }))).toEqual([201, 201]);
    expect(logs.error).toEqual([expect.stringMatching(/^A dry run on Items.add failed.*cost/)]);
  });

  it('admits a request whose policy function throws', async () => {
    const { get } = await startApp({
      controllers: [route(({ user }) => user.plan)],
      options: { dryRun: true },
    });
    expect((await get('/')).status).toBe(200);
  });

  it.skipIf(!hasRedis)(
    "admits while the store is down, even with onStoreError: 'deny'",
    async () => {
      const redis = await connectedRedis();
      const { get } = await startApp({
        controllers: [route(perMinute('own', 2))],
        options: { dryRun: true, onStoreError: 'deny', ...redis.options },
      });
      await redis.fail();
      expect(await statuses(2, () => get('/'))).toEqual([200, 200]);
    },
  );
});

describe("one limit's dry run", () => {
  const TRIAL = perMinute('trial', 1, { dryRun: true });

  it('leaves the other limits in force, and is not named as violated', async () => {
    const { get, limiter } = await startApp({ controllers: [route(TRIAL, perMinute('real', 2))] });
    const dryRuns: boolean[] = [];
    limiter.events$.subscribe((event) => event.type === 'refused' && dryRuns.push(event.dryRun));
    expect(await statuses(2, () => get('/'))).toEqual([200, 200]);
    expect((await get('/')).body).toMatchObject({ statusCode: 429, violated: ['real'] });
    expect(dryRuns).toEqual([true, false]);
  });

  it('is not shown to clients, who would slow down for it', async () => {
    const { get } = await startApp({
      controllers: [route(TRIAL, perMinute('real', 5))],
      options: { headers: ['standard', 'legacy'] },
    });
    const { headers } = await get('/');
    expect(headers['ratelimit-policy']).toBe('"real";q=5;w=60');
    expect(headers['x-ratelimit-remaining']).toBe('4');
  });

  it('admits a request whose key is bad for it alone', async () => {
    const key = ({ body }: any) => body.tenant;
    const { post } = await startApp({
      controllers: [route({ ...TRIAL, key }, perMinute('real', 1))],
    });
    expect(await statuses(2, () => post('/', { body: { tenant: [], tokens: 1 } }))).toEqual([
      201, 429,
    ]);
  });

  it('does not excuse a bad key or cost on a limit that is enforced', async () => {
    const key = ({ body }: any) => body.tenant;
    const { post } = await startApp({
      controllers: [route({ ...TRIAL, key }, perMinute('real', 9, { key }))],
    });
    expect((await post('/', { body: { tenant: [], tokens: 1 } })).status).toBe(400);
    expect((await post('/', { body: { tenant: 'a', tokens: -1 } })).status).toBe(400);
  });

  it('keeps what it has counted when it is enforced', async () => {
    let dryRun = true;
    const { get } = await startApp({ controllers: [route(() => ({ ...TRIAL, dryRun }))] });
    expect(await statuses(2, () => get('/'))).toEqual([200, 200]);
    dryRun = false;
    expect((await get('/')).status).toBe(429);
  });
});
