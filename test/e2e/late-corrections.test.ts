import { RateLimit, TokenCost, WaitForBudget } from 'nestjs-token-limiter';
import { expect, it } from 'vitest';
import { monthly, servePlan } from '../quotas/support.js';
import { statuses } from '../support/app.js';
import { perMinute, routeWith } from '../support/controllers.js';

it('flush() gives up on an actual that never answers', async () => {
  const cost = TokenCost({ estimate: 100, actual: () => new Promise<number>(() => {}) });
  const { get, limiter, used } = await servePlan(monthly(1000), {
    controllers: [routeWith(RateLimit('plan'), cost)],
    options: { storeTimeout: '10ms' },
  });
  await get('/');
  await limiter.flush();
  expect(await used()).toEqual([100]);
});

it('@WaitForBudget does not wait for always', async () => {
  const { get } = await servePlan(monthly(1000), {
    controllers: [routeWith(RateLimit('plan'), WaitForBudget({ maxWait: '1h' }))],
    options: { always: perMinute(1, { key: 'user' }) },
  });
  expect(await statuses(2, () => get('/'))).toEqual([200, 429]);
});
