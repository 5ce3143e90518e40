import { MemoryStore, RateLimit, TokenCost } from 'nestjs-token-limiter';
import { expect, it } from 'vitest';
import { PLATFORMS, statuses } from '../support/app.js';
import { routeWith } from '../support/controllers.js';
import { APRIL, monthly, servePlan, startPlan } from './support.js';

const plan = monthly(100, { name: 'budget', alertAt: [0.5, 0.8] });
const sharesIn = (events: any[]) => events.flatMap(({ share }) => share ?? []);

it('comes once for each share, key and period', async () => {
  const { limiter, events, clock } = await startPlan(plan);
  await limiter.consume('plan', 'ann', { cost: 49 });
  expect(events).toEqual([]);
  await limiter.consume('plan', 'ann');
  expect(events).toEqual([
    { type: 'alert', policy: 'plan', name: 'budget', key: 'ann', share: 0.5, used: 50, limit: 100 },
  ]);
  await limiter.refund('plan', 'ann', { cost: 50 });
  await limiter.consume('plan', 'ann', { cost: 60 });
  expect(sharesIn(events)).toEqual([0.5]);
  await limiter.recordUsage('plan', 'ann', { cost: 500 });
  await limiter.consume('plan', 'bob', { cost: 50 });
  clock.now = APRIL;
  await limiter.consume('plan', 'ann', { cost: 80 });
  expect(sharesIn(events)).toEqual([0.5, 0.8, 0.5, 0.5, 0.8]);
});

it('comes from one of the apps that share a store, and again for a new amount', async () => {
  const store = new MemoryStore();
  const apps = [
    await startPlan(plan, { store }),
    await startPlan(plan, { store }),
    await startPlan({ ...plan, limit: 120 }, { store }),
  ];
  await apps[0].limiter.consume('plan', 'ann', { cost: 60 });
  for (const { limiter } of apps) await limiter.consume('plan', 'ann');
  expect(apps.map(({ events }) => sharesIn(events))).toEqual([[0.5], [], [0.5]]);
});

it('is not set off by an estimate, a peek, a refusal or a cancel', async () => {
  const { limiter, events } = await startPlan(plan);
  await limiter.peek('plan', 'ann', { cost: 90 });
  await limiter.tryConsume('plan', 'ann', { cost: 101 });
  await (await limiter.reserve('plan', 'ann', { cost: 90 })).cancel();
  await (await limiter.reserve('plan', 'ann', { cost: 90 })).settle(10);
  expect(sharesIn(events)).toEqual([]);
  await (await limiter.reserve('plan', 'ann', { cost: 1 })).settle(40);
  expect(sharesIn(events)).toEqual([0.5]);
});

it('comes in a dry run too', async () => {
  const { limiter, events } = await startPlan(plan, { dryRun: true });
  await limiter.consume('plan', 'ann', { cost: 50 });
  expect(sharesIn(events)).toEqual([0.5]);
});

it('is exact where the share times the limit is not', async () => {
  const { limiter, events } = await startPlan(monthly(100, { alertAt: [0.07, '0.075'] }));
  await limiter.consume('plan', 'ann', { cost: 7 });
  expect(sharesIn(events)).toEqual([0.07]);
});

it.each([0, Infinity])('never comes for a free call under a limit of %d', async (limit) => {
  const { limiter, events } = await startPlan({ ...plan, limit });
  await limiter.consume('plan', 'ann', { cost: 0 });
  expect(events).toEqual([]);
});

it.each(PLATFORMS)('follows the actual cost on %s, and has the request', async (platform) => {
  const { get, events } = await servePlan(plan, {
    platform,
    controllers: [routeWith(RateLimit('plan'), TokenCost({ estimate: 60, actual: () => 30 }))],
  });
  await statuses(2, (at) => get(`/?call=${at}`));
  await expect
    .poll(() => events)
    .toMatchObject([
      { share: 0.5, used: 60, request: { user: { id: 'ann' }, query: { call: '1' } } },
    ]);
});

it('comes for a quota of requests, on a route with no cost', async () => {
  const { get, events } = await servePlan(monthly(4, { unit: 'requests', alertAt: [0.5] }), {
    controllers: [routeWith(RateLimit('plan'))],
  });
  await statuses(3, () => get('/'));
  expect(events).toMatchObject([{ share: 0.5, used: 2 }]);
});
