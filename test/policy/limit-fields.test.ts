import { Controller, Get, HttpException, Query, Redirect } from '@nestjs/common';
import { RateLimit, TokenCost } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { fakeClock, PLATFORMS, startApp, startService, statuses } from '../support/app.js';
import { leftIn, perMinute, routeWith } from '../support/controllers.js';

const bucket = { limit: 7, window: '1s', algorithm: 'token-bucket' } as const;

describe('burst', () => {
  it.each([10, () => 10, async () => '10'])('of %o is what the bucket holds', async (burst) => {
    const clock = fakeClock();
    const { factory } = await startService({ clock: clock.read });
    const limiter = factory.create('p', { ...bucket, key: 'global', burst });
    expect(await limiter.consume({}, { cost: 10 })).toMatchObject({
      limit: 10,
      remaining: 0,
      resetMs: 1429,
      limits: [{ name: 'p-global-tokens-1s', limit: 10, windowMs: 1429 }],
    });
    expect(await limiter.tryConsume({})).toMatchObject({ retryAfterMs: 143 });
    clock.now = 1000;
    expect(await limiter.peek({})).toMatchObject({ remaining: 7 });
    clock.now = 60_000;
    expect(await limiter.tryConsume({}, { cost: 11 })).toMatchObject({
      code: 'COST_EXCEEDS_LIMIT',
      remaining: 10,
    });
  });

  it.each([0, () => 0])('admits nothing under a limit of %o', async (limit) => {
    const { factory } = await startService();
    const limiter = factory.create('p', { ...bucket, key: 'global', limit, burst: 10 });
    expect(await limiter.tryConsume({})).toMatchObject({ code: 'COST_EXCEEDS_LIMIT', limit: 0 });
  });

  it('may be under the limit, and is no part of the identity', async () => {
    const { factory } = await startService({ clock: () => 0 });
    await factory.create('p', { ...bucket, burst: 2 }).consume('ann', { cost: 2 });
    expect(await factory.create('p', { ...bucket, burst: 2 }).peek('ann')).toMatchObject({
      retryAfterMs: 143,
    });
    expect(await factory.create('p', bucket).peek('ann')).toMatchObject({ remaining: 5 });
  });

  it.each(PLATFORMS)('admits a constant cost above the refill on %s', async (platform) => {
    const { get } = await startApp({
      platform,
      options: { clock: () => 0 },
      controllers: [routeWith(RateLimit({ ...bucket, name: 'b', burst: 10 }), TokenCost(9))],
    });
    const first = await get('/');
    expect(first.headers['ratelimit-policy']).toMatch(/^"b";q=10;w=2/);
    expect(leftIn(first)).toEqual({ b: 1 });
    expect((await get('/')).body).toMatchObject({ retryAfterMs: 1143 });
  });
});

it.each([
  [perMinute(1, { burst: 2 }), "burst needs algorithm: 'token-bucket'"],
  [{ ...bucket, burst: 1.5 }, 'burst must be a whole number'],
  [{ ...bucket, burst: Infinity }, 'burst must be a whole number'],
  [perMinute(1, { isFailure: () => true }), "isFailure needs count: 'failures' or 'successes'"],
  [perMinute(1, { count: 'failures', isFailure: 401 }), 'isFailure must be a function'],
  [perMinute(1, { onStoreError: 'ignore' }), 'onStoreError must be one of'],
])('%j stops start-up', async (limit: any, message) => {
  await expect(startService({ policies: { p: limit } })).rejects.toThrow(message);
});

describe.each(PLATFORMS)('on %s', (platform) => {
  @Controller()
  class Login {
    @Get()
    @RateLimit('login')
    @Redirect()
    login(@Query('status') status: string) {
      if (Number(status) >= 400) throw new HttpException('No', Number(status));
      return { url: '/', statusCode: Number(status) };
    }
  }

  async function attempts(limit: object, asked: number[]) {
    const { url, logs } = await startApp({
      platform,
      controllers: [Login],
      options: { policies: { login: perMinute(2, { count: 'failures', ...limit }) } },
    });
    const attempt = (at: number) => fetch(`${url}/?status=${asked[at]}`, { redirect: 'manual' });
    return { got: await statuses(asked.length, attempt), logs };
  }

  it('isFailure can count a redirect', async () => {
    const limit = { isFailure: ({ status }) => status === 302 };
    const { got } = await attempts(limit, [303, 303, 303, 302, 302, 303]);
    expect(got).toEqual([303, 303, 303, 302, 302, 429]);
  });

  it('isFailure can count only 401s, and sees the error', async () => {
    const limit = { isFailure: ({ error }) => error?.getStatus() === 401 };
    const { got } = await attempts(limit, [400, 500, 403, 401, 401, 400]);
    expect(got).toEqual([400, 500, 403, 401, 401, 429]);
  });

  it("isFailure also decides what is one of 'successes'", async () => {
    const limit = { count: 'successes', isFailure: ({ status }) => status >= 500 };
    expect((await attempts(limit, [500, 500, 404, 404, 500])).got).toEqual([
      500, 500, 404, 404, 429,
    ]);
  });

  it('an isFailure that throws is logged, and the charge stays', async () => {
    const { got, logs } = await attempts({ isFailure: ({ error }) => error.x }, [303, 303, 303]);
    expect(got).toEqual([303, 303, 429]);
    expect(logs.error).toEqual([expect.stringMatching(/^isFailure .* on Login\.login failed/)]);
  });

  it('concurrency may be a function', async () => {
    let finish: () => void;
    const finished = new Promise<void>((resolve) => (finish = resolve));
    let running = 0;
    @Controller()
    class Slow {
      @Get()
      @RateLimit({ concurrency: async ({ query }) => query.slots })
      work() {
        running++;
        return finished;
      }
    }
    const { get } = await startApp({ platform, controllers: [Slow] });
    const first = get('/?slots=1');
    await expect.poll(() => running).toBe(1);
    expect((await get('/?slots=1')).status).toBe(429);
    const second = get('/?slots=2');
    await expect.poll(() => running).toBe(2);
    finish();
    expect([(await first).status, (await second).status]).toEqual([200, 200]);
  });

  it('a limit of Infinity counts, and is left out of headers', async () => {
    const { get, limiter } = await startApp({
      platform,
      options: {
        headers: ['standard', 'legacy', 'openai'],
        policies: { open: [perMinute(Infinity), { concurrency: Infinity }] },
      },
      controllers: [routeWith(RateLimit('open'), TokenCost(1e14))],
    });
    expect(await statuses(11, () => get('/'))).toEqual(Array(11).fill(200));
    expect(Object.keys((await get('/')).headers).join()).not.toMatch(/ratelimit/);
    await expect
      .poll(() => limiter.usage('open', '127.0.0.1'))
      .toMatchObject([{ limit: Infinity, used: 12e14, remaining: Infinity }, { used: 0 }]);
  });

  it('remaining is not that of a wider limit with a smaller share left', async () => {
    const clock = fakeClock();
    const { get } = await startApp({
      platform,
      options: { clock: clock.read, headers: 'legacy', always: perMinute(100) },
      controllers: [routeWith(RateLimit({ limit: 3, window: '1s' }))],
    });
    await statuses(40, () => ((clock.now += 1000), get('/')));
    clock.now += 1000;
    expect((await get('/')).headers).toMatchObject({
      'x-ratelimit-limit': '3',
      'x-ratelimit-remaining': '2',
    });
  });
});

it('remaining compares only limits that cost the call the same', async () => {
  const plan = [perMinute(10, { unit: 'requests' }), perMinute(1000)];
  const { limiter } = await startService({ policies: { plan } });
  expect(await limiter.consume('plan', 'ann', { cost: 900 })).toMatchObject({ remaining: 100 });
});

it('what was used under Infinity counts once the limit is finite', async () => {
  const { factory } = await startService({ clock: () => 0 });
  for (const algorithm of ['fixed-window', 'sliding-window', 'token-bucket']) {
    await factory.create('p', perMinute(Infinity, { algorithm })).consume('ann', { cost: 7 });
    const finite = factory.create('p', perMinute(10, { algorithm }));
    expect(await finite.peek('ann')).toMatchObject({ remaining: 3 });
  }
});

it("a dry run's fault in code is logged once a minute, and refuses nobody", async () => {
  const clock = fakeClock();
  const plan = perMinute(0, { dryRun: true, key: ({ user }) => user.org.id });
  const { limiter, logs } = await startService({ clock: clock.read, policies: { plan } });
  for (clock.now of [0, 59_999, 60_000]) await limiter.consume('plan', { user: {} });
  expect(logs.error).toEqual(
    Array(2).fill(expect.stringMatching(/^A dry run on The policy 'plan'/)),
  );
});

describe('a list of policies', () => {
  const policies = {
    user: perMinute(10, { key: 'user' }),
    provider: perMinute(15, { key: 'global' }),
    chosen: () => perMinute(99, { key: 'user' }),
  };
  const both = ['user', 'provider'];

  it('is decided all or nothing, on the budgets that each has alone', async () => {
    const { limiter } = await startService({ policies });
    const used = async (key: string) => (await limiter.usage(both, key)).map((each) => each.used);
    const reservation = await limiter.reserve(both, 'ann', { cost: 10 });
    expect((await limiter.tryConsume(both, 'bob', { cost: 6 })).allowed).toBe(false);
    expect(await used('bob')).toEqual([0, 10]);
    await reservation.settle(4);
    await limiter.consume([...both, 'user', 'chosen'], { user: { id: 'ann' } });
    await limiter.recordUsage(both, 'ann', { cost: 2 });
    expect(await used('ann')).toEqual([7, 7]);
    expect(await limiter.peek('provider')).toMatchObject({ remaining: 8 });
    await limiter.refund(both, 'ann', { cost: 3 });
    expect(await used('ann')).toEqual([4, 7]);
    await limiter.block(both, 'ann', '1m');
    expect((await limiter.peek(both, 'ann')).allowed).toBe(false);
    await limiter.reset(both, 'ann');
    expect(await used('ann')).toEqual([0, 7]);
  });

  it.each([[[]], [['user', 'nope']], [['user', 5]], [[['user']]]])(
    'of %j rejects, and charges nothing',
    async (names: any) => {
      const { limiter } = await startService({ policies });
      await expect(limiter.consume(names, 'ann')).rejects.toThrow(/^LimiterService: /);
      expect(await limiter.usage('user', 'ann')).toMatchObject([{ used: 0 }]);
    },
  );
});

it.each([['ann'], [{ user: { id: 'ann' } }], [undefined]])(
  "block and reset for %j act on a 'global' limit that only names",
  async (caller) => {
    const plan = [
      perMinute(5, { key: 'user' }),
      perMinute(() => 5, { key: 'global', name: 'all' }),
    ];
    const { limiter } = await startService({ policies: { plan } });
    const admitsBob = async () => (await limiter.peek('plan', { user: { id: 'bob' } })).allowed;
    await limiter.block('plan', caller, '1m', { only: ['all'] });
    await limiter.reset('plan', 'ann');
    expect(await admitsBob()).toBe(false);
    await limiter.reset('plan', caller, { only: ['all'] });
    expect(await admitsBob()).toBe(true);
  },
);
