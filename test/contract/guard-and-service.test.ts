import { Controller, Get, mixin, Post, Req, UseGuards } from '@nestjs/common';
import fc from 'fast-check';
import {
  MemoryStore,
  RateLimit,
  RateLimitException,
  Reserved,
  TokenCost,
} from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { fakeClock, PLATFORMS, startApp, startService, statuses } from '../support/app.js';
import { as, perMinute, routeWith, TokenGuard } from '../support/controllers.js';

const failOn = (name: string, value: (request) => unknown) => (request) => {
  if (request.body.fault === name) throw new Error(`The ${name} failed`);
  return value(request);
};

const PLANS = {
  ann: [
    { name: 'plan', key: 'user', limit: 60, window: '10s', blockFor: '15s' },
    { name: 'slots', key: 'user', concurrency: 3 },
  ],
  bob: [
    { name: 'plan', key: 'user', limit: 90, window: '10s', algorithm: 'token-bucket', burst: 40 },
  ],
  eve: [{ name: 'quota', key: 'user', limit: 300, period: 'day' }],
};

const POLICIES: any = {
  plan: failOn('policy', ({ user }) => PLANS[user.id]),
  shared: [
    {
      name: 'all',
      key: 'global',
      limit: 12,
      window: '10s',
      unit: 'requests',
      algorithm: 'fixed-window',
    },
    {
      name: 'trial',
      key: failOn('dry key', ({ user }) => user.id),
      limit: 30,
      window: '10s',
      dryRun: true,
    },
    {
      name: 'team',
      key: ({ user }) => user.id.length,
      limit: failOn('limit', () => 150),
      window: '1m',
      skip: ({ user, body }) => user.id === 'eve' && body.cost < 5,
    },
  ],
};

const steps = fc.record({
  afterMs: fc.oneof(
    { weight: 9, arbitrary: fc.nat(1500) },
    { weight: 1, arbitrary: fc.nat(40_000) },
  ),
  user: fc.constantFrom('ann', 'ann', 'bob', 'eve'),
  cost: fc.oneof({ weight: 9, arbitrary: fc.nat(30) }, { weight: 1, arbitrary: fc.constant(70) }),
  fault: fc.constantFrom(...Array(12).fill(null), 'policy', 'limit', 'dry key', 'dry key', 'skip'),
  isVip: fc.nat(15).map((value) => value === 0),
  extension: fc.option(fc.nat(20), { freq: 2 }),
  actual: fc.nat(40),
});

it('decides the same calls alike through the guard and through the service', async () => {
  const clock = fakeClock();
  const options = () => ({
    clock: clock.read,
    store: new MemoryStore(),
    policies: POLICIES,
    skip: failOn('skip', ({ user, body }) => user && body.isVip),
  });
  /** What both do with a reservation. */
  const work = async (reservation, { extension, actual }) => {
    const extended = extension === null ? null : await reservation.extend(extension);
    await reservation.settle(actual);
    return { decision: reservation.decision, extended };
  };
  @Controller()
  class Chat {
    @Post()
    @UseGuards(TokenGuard)
    @RateLimit('plan', 'shared')
    @TokenCost(({ body }) => body.cost)
    post(@Req() { body }, @Reserved() reservation) {
      return work(reservation, body);
    }
  }
  const guard = await startApp({ controllers: [Chat], options: options() });
  const service = await startService(options());
  const [ofGuard, ofService] = [guard, service].map(({ limiter }) => {
    const heard: unknown[] = [];
    limiter.events$.subscribe((event) => heard.push({ ...event, request: undefined }));
    limiter.charges$.subscribe((event) => heard.push({ ...event, id: '', request: undefined }));
    return heard;
  });
  const seen = new Set<number>();

  for (const { afterMs, user, ...body } of fc.sample(steps, { seed: 12, numRuns: 600 })) {
    clock.now += afterMs;
    // A skip that reads the user cannot spare a request what happens before the guards.
    if (body.isVip) body.fault = null;
    const reply = await guard.post('/', as(user, { body }));
    const expected = await service.limiter
      .reserve(['plan', 'shared'], { user: { id: user }, body }, { cost: body.cost })
      .then(
        async (reservation) => ({ status: 201, body: await work(reservation, body) }),
        (error) =>
          error instanceof RateLimitException
            ? { status: 429, body: error.getResponse() }
            : { status: 500 },
      );
    expect(reply, JSON.stringify([user, body])).toMatchObject(JSON.parse(JSON.stringify(expected)));
    seen.add(reply.status);
  }
  expect(seen).toEqual(new Set([201, 429, 500]));
  expect(ofGuard).toEqual(ofService);
  // Nest has one logger for both apps.
  const faultsOn = (place: string) =>
    service.logs.error.filter((line) => line.startsWith(`A dry run on ${place}`));
  expect(faultsOn('Chat.post').length).toBeGreaterThan(0);
  expect(faultsOn('The policies')).toHaveLength(faultsOn('Chat.post').length);
});

describe('in the service, as under the guard', () => {
  const login = perMinute(2, { count: 'failures', blockFor: '15m' });

  it('reservations that may yet be cancelled start no block', async () => {
    const { limiter } = await startService({ policies: { login } });
    const attempts = await Promise.allSettled([1, 2, 3].map(() => limiter.reserve('login', 'ann')));
    for (const attempt of attempts)
      if (attempt.status === 'fulfilled') await attempt.value.cancel();
    expect(attempts.map(({ status }) => status)).toEqual(['fulfilled', 'fulfilled', 'rejected']);
    expect(await limiter.usage('login', 'ann')).toMatchObject([{ used: 0, blockedMs: 0 }]);
  });

  it('settled ones do', async () => {
    const { limiter } = await startService({ policies: { login }, clock: () => 0 });
    for (let attempt = 0; attempt < 2; attempt++)
      await (await limiter.reserve('login', 'ann')).settle(1);
    expect(await limiter.tryConsume('login', 'ann')).toMatchObject({ retryAfterMs: 900_000 });
  });

  it.each([
    ['key', { key: () => Promise.reject(new Error('lookup')) }],
    ['limit', { key: 'global', limit: () => 'lots' }],
    ['unit', { key: 'global', unit: 'output' }],
  ])('a dry run whose %s fails is left out, and logged once', async (_, fault) => {
    const p = [
      perMinute(5, { key: 'user' }),
      perMinute(5, { name: 'trial', dryRun: true, ...fault }),
    ];
    const { limiter, logs } = await startService({ policies: { p } });
    const consume = () => limiter.tryConsume('p', { user: { id: 1 } }, { cost: { tokens: 2 } });
    expect(await consume()).toMatchObject({ allowed: true, limits: [{ remaining: 3 }] });
    await consume();
    expect(logs.error).toEqual([expect.stringMatching(/^A dry run on The policy 'p' failed/)]);
  });
});

describe.each(PLATFORMS)('on %s', (platform) => {
  it('a module in a dry run admits a policy function’s two limits of one name, and logs them', async () => {
    const options = { dryRun: true, policies: { p: () => [perMinute(1), perMinute(2)] } };
    const { get, limiter, logs } = await startApp({
      platform,
      options,
      controllers: [routeWith(RateLimit('p'))],
    });
    expect((await get('/')).status).toBe(200);
    expect(await limiter.tryConsume('p', { ip: '192.0.2.1' })).toMatchObject({ allowed: true });
    expect(logs.error).toEqual(Array(2).fill(expect.stringContaining('two limits are named')));
  });

  it.each([
    ['throws', async ({ user }) => (user.id === 'pro' ? 2 : 1)],
    ['falls back', (request) => (async () => (request.user.id === 'pro' ? 2 : 1))().catch(() => 0)],
  ])(
    'functions may share a lookup that is cached by request, and %s without a user',
    async (_, lookUp) => {
      const cache = new WeakMap();
      const limit = (request) =>
        cache.get(request) ?? cache.set(request, lookUp(request)).get(request);
      const route = routeWith(
        RateLimit(perMinute(limit), { limit, window: '1h' }),
        UseGuards(TokenGuard),
      );
      const { get } = await startApp({ platform, controllers: [route] });
      expect(await statuses(3, () => get('/', as('pro')))).toEqual([200, 200, 429]);
    },
  );

  it('a mixin() controller has one budget in all processes, apart from another mixin’s', async () => {
    const controllerAt = (path: string) => {
      @Controller(path)
      class Generic {
        @Get()
        @RateLimit(perMinute(2))
        get() {}
      }
      return mixin(Generic);
    };
    const options = { store: new MemoryStore() };
    const start = () => startApp({ platform, options, controllers: ['a', 'b'].map(controllerAt) });
    const apps = [await start(), await start(), await start()];
    expect(await statuses(3, (n) => apps[n].get('/a'))).toEqual([200, 200, 429]);
    expect((await apps[0].get('/b')).status).toBe(200);
  });
});
