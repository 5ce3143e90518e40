import { MemoryStore, RateLimit, TokenCost } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { PLATFORMS, startApp, startService, statuses } from '../support/app.js';
import { perMinute, routeWith } from '../support/controllers.js';
import { APRIL, DAY, MARCH, monthly, servePlan, startPlan } from './support.js';

const ann = { user: { id: 'ann' } };

describe.each(PLATFORMS)('on %s', (platform) => {
  it('a quota refuses until the millisecond in which its period ends', async () => {
    const { get, clock, events } = await servePlan(monthly(2), {
      platform,
      controllers: [routeWith(RateLimit('plan'))],
    });
    expect(await statuses(2, () => get('/'))).toEqual([200, 200]);
    clock.now = APRIL - 1;
    expect(await get('/')).toMatchObject({
      status: 429,
      body: { code: 'QUOTA_EXHAUSTED', retryAfterMs: 1, violated: ['plan-user-tokens-month'] },
      headers: { 'ratelimit-policy': `"plan-user-tokens-month";q=2;w=${31 * 86_400}` },
    });
    expect(events).toMatchObject([{ type: 'refused', decision: { code: 'QUOTA_EXHAUSTED' } }]);
    clock.now = APRIL;
    expect((await get('/')).status).toBe(200);
  });

  it('a spent balance tells the client not to retry, and a top-up opens it', async () => {
    let bought = 5;
    const { get, clock } = await servePlan(
      monthly(() => bought, { period: 'lifetime' }),
      { platform, controllers: [routeWith(RateLimit('plan'), TokenCost(5))] },
    );
    expect((await get('/')).headers.ratelimit).toBe('"plan-user-tokens-lifetime";a=0;r=0');
    clock.now += 4000 * DAY;
    const refusal = await get('/');
    expect(refusal.body).toMatchObject({ code: 'QUOTA_EXHAUSTED', retryAfterMs: null });
    expect(refusal.headers).toMatchObject({ 'x-should-retry': 'false' });
    expect(refusal.headers).not.toHaveProperty('retry-after');
    bought += 5;
    expect(await statuses(2, () => get('/'))).toEqual([200, 429]);
  });
});

it.each([
  ['day', 'day', DAY],
  ['week', 'week', 7 * DAY],
  [' Month ', 'month', 31 * DAY],
  [{ every: 'year' }, 'year', 365 * DAY],
  ['lifetime', 'lifetime', Infinity],
  [async () => 'day', 'quota', DAY],
])('the period %o gives a name that ends in %s', async (period, ending, windowMs) => {
  const { limiter } = await startPlan(monthly(5, { period, unit: 'microdollars' }));
  expect((await limiter.consume('plan', ann)).limits).toMatchObject([
    { name: `plan-user-microdollars-${ending}`, windowMs },
  ]);
});

it('a cost that no period can hold waits for ever', async () => {
  const { limiter } = await startPlan(monthly(5));
  expect(await limiter.tryConsume('plan', 'ann', { cost: 6 })).toMatchObject({
    code: 'QUOTA_EXHAUSTED',
    retryAfterMs: Infinity,
  });
});

it('a lifetime has no reset once anything is used', async () => {
  const { limiter } = await startPlan(monthly(5, { period: 'lifetime' }));
  expect(await limiter.peek('plan', 'ann')).toMatchObject({ resetMs: 0 });
  expect(await limiter.consume('plan', 'ann')).toMatchObject({ resetMs: Infinity });
});

it('the identity has every, and not the amount, zone, anchor or alerts', async () => {
  const { factory, clock } = await startPlan([]);
  clock.now += 20 * DAY;
  const usedUnder = async (period: unknown, more = {}) =>
    (await factory.create('p', monthly(9, { name: 'q', period, ...more })).usage(ann))[0].used;
  await factory.create('p', monthly(5, { name: 'q' })).consume('ann', { cost: 3 });
  expect(await usedUnder({ every: 'month', timeZone: 'Asia/Tokyo' })).toBe(3);
  expect(await usedUnder({ every: 'month', anchor: '2026-01-05T00:00Z' })).toBe(3);
  expect(await usedUnder(() => 'month', { alertAt: [0.5], onStoreError: 'allow' })).toBe(3);
  expect(await usedUnder('year')).toBe(0);
});

it("a policy function gives each customer that customer's own period", async () => {
  const { limiter } = await startPlan(({ user }) =>
    monthly(1, { period: { every: 'month', anchor: user.since, timeZone: user.zone } }),
  );
  const resetOf = async (user: object) => (await limiter.consume('plan', { user })).resetMs;
  expect(await resetOf({ id: 1, since: new Date('2026-01-11'), zone: null })).toBe(10 * DAY);
  expect(await resetOf({ id: 2, since: '2026-01-21T01:00+01:00' })).toBe(20 * DAY);
  expect(await resetOf({ id: 3, since: null, zone: 'America/Bogota' })).toBe(5 * 3_600_000);
});

it("holds carry over a period's end, and their settles count in the new one", async () => {
  const { limiter, clock, used } = await startPlan(monthly(100));
  const reserve = () => limiter.reserve('plan', 'ann', { cost: 30 });
  const [lower, higher, cancelled] = [await reserve(), await reserve(), await reserve()];
  clock.now = APRIL;
  await limiter.consume('plan', 'ann', { cost: 5 });
  expect(await used()).toEqual([95]);
  await Promise.all([lower.settle(1), higher.settle(37), cancelled.cancel()]);
  expect(await used()).toEqual([43]);
});

describe('a quota is not handed out again', () => {
  const store = new MemoryStore();

  it('by a handler that is renamed', async () => {
    const inline = routeWith(RateLimit(monthly(1)));
    await expect(startApp({ options: { store }, controllers: [inline] })).rejects.toThrow(
      '@RateLimit on Limited.get: a quota must be in a named policy or in always',
    );
    await expect(startService({ store, default: monthly(1) })).rejects.toThrow('named policy');
    await startService({ store, always: monthly(1), default: 'p', policies: { p: monthly(1) } });
  });

  it('by a restart', async () => {
    const policies = { plan: monthly(1) };
    await expect(startService({ policies })).rejects.toThrow(/RedisStore.*new MemoryStore\(\)/);
    const { factory } = await startService();
    expect(() => factory.create('p', monthly(1))).toThrow('needs the store option');
    await startService({ policies, enabled: false });
  });

  it('where a policy function gives it', async () => {
    const { limiter } = await startService({ policies: { plan: () => monthly(1) } });
    await expect(limiter.consume('plan', ann)).rejects.toThrow('needs the store option');
    const { get, logs } = await servePlan([], {
      controllers: [routeWith(RateLimit(() => monthly(1)))],
    });
    expect(await statuses(2, () => get('/'))).toEqual([500, 500]);
    expect(logs.error[0]).toContain('named policy');
  });

  it.each([['ann'], [ann]])('by a reset of %j that does not name it', async (caller) => {
    const { limiter, used } = await startPlan([
      perMinute(5, { key: 'user' }),
      monthly(5, { name: 'budget' }),
    ]);
    await limiter.consume('plan', 'ann');
    await limiter.reset('plan', caller);
    expect(await used()).toEqual([0, 1]);
    await limiter.reset('plan', caller, { only: ['budget'] });
    expect(await used()).toEqual([0, 0]);
  });
});

it.each([
  [{ window: '1m' }, 'period in place of window and algorithm'],
  [{ algorithm: 'fixed-window' }, 'period in place of window and algorithm'],
  [{ burst: 2 }, "unknown field 'burst'"],
  [{ anchor: new Date(MARCH) }, 'It goes in the period'],
  [{ period: undefined }, 'period must be'],
  [{ period: null }, 'period must be'],
  [{ period: 'monthly' }, "period must be one of 'day'"],
  [{ period: '30d' }, "period must be one of 'day'"],
  [{ period: { every: 'month', timeZone: 'Europe/Pariss' } }, 'an IANA time zone'],
  [{ period: { every: 'month', anchor: '2027-01-31T09:00' } }, 'with no offset'],
  [{ period: { every: 'month', anchor: 1_800_000_000 } }, 'seconds or milliseconds'],
  [{ period: { every: 'month', anchor: new Date(NaN) } }, 'a valid Date'],
  [{ alertAt: [80] }, 'as 0.8 is for 80%'],
  [{ alertAt: ['80%'] }, 'as 0.8 is for 80%'],
  [{ alertAt: [1] }, 'below 1'],
  [{ alertAt: 0.8 }, 'a list'],
  [{ alertAt: [0.8], period: 'lifetime' }, 'alertAt needs a calendar period'],
])('a quota with %j is an error, also after a good one', async (fields, message) => {
  const { factory } = await startPlan([]);
  factory.create('p', monthly(1));
  factory.create('p', monthly(1, { alertAt: [0.5] }));
  factory.create('p', monthly(1, { period: { every: 'month' } }));
  expect(() => factory.create('p', monthly(1, fields))).toThrow(message);
});

it.each(['1 month', '1M', '1y', 'month', 'monthly'])(
  'a window of %j points to period',
  async (window) => {
    await expect(startPlan({ limit: 1, window })).rejects.toThrow("write period: 'month'");
  },
);

it('a bad period from a function rejects, and charges no other limit', async () => {
  const { limiter, used } = await startPlan([
    perMinute(5, { key: 'user' }),
    monthly(5, { period: ({ user }) => ({ every: 'day', timeZone: user.zone }) }),
  ]);
  await expect(limiter.consume('plan', { user: { id: 'ann', zone: 'Mars' } })).rejects.toThrow(
    'the result of the period function.timeZone',
  );
  await expect(limiter.consume('plan', 'ann')).rejects.toThrow('a period is a function');
  expect(await used(ann)).toEqual([0, 0]);
});
