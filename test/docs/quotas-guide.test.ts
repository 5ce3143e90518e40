import { Controller, Post } from '@nestjs/common';
import { MemoryStore, RateLimit, TokenCost } from 'nestjs-token-limiter';
import { expect, it } from 'vitest';
import { APRIL, DAY, servePlan, startPlan } from '../quotas/support.js';
import { statuses } from '../support/app.js';
import { runExample } from './run-example.js';

const step = (heading: string, declared?: object) => runExample('quotas', heading, declared);

@Controller()
class Chat {
  @Post() @RateLimit('plan') @TokenCost({ microdollars: 400_000 }) ask() {}
}

it('an organisation goes from the free plan to a budget, an email, a refund and a usage page', async () => {
  const mails: string[][] = [];
  class Mailer {
    send = async (...mail: string[]) => void mails.push(mail);
  }
  const { plan } = await step('A monthly budget');
  const { BudgetAlerts } = await step('An email at 80%', { Mailer });
  const { UsageController } = await step('A usage page');
  const user = { id: 'ann', org: { id: 'acme', monthlyDollars: 2, subscribedAt: null as any } };
  const { post, get, clock, limiter } = await servePlan(plan, {
    options: { user: () => user },
    controllers: [Chat, UsageController],
    providers: [Mailer, BudgetAlerts],
  });
  const { refundCall } = await step('A refund by support', { limiter });
  const ledger = new Map<string, unknown[]>();
  const addToLedger = async (id: string, ...row: unknown[]) => void ledger.set(id, row);
  await runExample('operations', 'Charges', { limiter, addToLedger });
  const budget = async () => (await get('/usage')).body.find(({ name }) => name === 'budget');

  expect(await statuses(21, () => post('/'))).toEqual([...Array(20).fill(201), 429]);
  expect(ledger.size).toBe(0);

  clock.now += 9 * DAY;
  user.org.subscribedAt = new Date(clock.now);
  await statuses(3, () => post('/'));
  expect(mails).toEqual([]);
  expect(await statuses(3, () => post('/'))).toEqual([201, 201, 429]);
  expect(mails).toEqual([['acme', "You have used 80% of this month's budget."]]);

  const call = { id: 'call-1', microdollars: 400_000, madeAt: new Date(clock.now) };
  expect([await refundCall(user, call), await refundCall(user, call)]).toEqual([true, false]);
  expect(await budget()).toMatchObject({ used: 1_600_000, remaining: 400_000, resetMs: 31 * DAY });
  const amounts = [...Array(5).fill(400_000), -400_000];
  expect([...ledger.values()]).toEqual(amounts.map((amount) => [call.madeAt, 'ann', amount]));

  clock.now = APRIL + 9 * DAY;
  await post('/');
  await refundCall(user, { ...call, id: 'call-2' });
  expect(await budget()).toMatchObject({ used: 400_000 });
});

it('credits are topped up, come back whole when the store loses them, and are restored', async () => {
  let bought = '0';
  const policies = await step('Prepaid credits', { totalBought: async () => bought });
  const store = new MemoryStore();
  const { limiter } = await startPlan([], { store, policies });
  const { restoreBalance } = await step('When the store loses data', { limiter });
  const user = { org: { id: 'acme' } };
  const balance = async () => (await limiter.usage('credits', { user }))[0].remaining;

  expect(await limiter.tryConsume('credits', { user })).toMatchObject({ retryAfterMs: Infinity });
  bought = '1000';
  await (await limiter.reserve('credits', { user }, { cost: 900 })).settle(1200);
  bought = '2000';
  expect(await balance()).toBe(800);
  store.clear();
  expect(await balance()).toBe(2000);
  await restoreBalance(user, 1200);
  await restoreBalance(user, 1200);
  expect(await balance()).toBe(800);
});

it('a call that the budget has no room for is paid from credits', async () => {
  const { plan } = await step('A monthly budget');
  const { credits } = await step('Prepaid credits', { totalBought: async () => '700000' });
  const { limiter } = await startPlan([], { policies: { plan, credits } });
  const { reserveFor } = await step('The budget first, then credits', { limiter });
  const user = { id: 'ann', org: { id: 'acme', monthlyDollars: 1, subscribedAt: new Date(0) } };
  const payers: string[] = [];
  limiter.charges$.subscribe(({ policies }) => payers.push(...policies));
  const cost = { microdollars: 600_000 };
  const call = async () => (await reserveFor(user, cost)).settle(cost);

  await call();
  await call();
  await expect(call()).rejects.toMatchObject({ decision: { limits: [{ name: 'credits' }] } });
  expect(payers).toEqual(['plan', 'credits']);
});
