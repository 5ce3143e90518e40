import { ObjectId } from 'bson';
import { describe, expect, it } from 'vitest';
import { perMinute } from '../support/controllers.js';
import { APRIL, DAY, MARCH, monthly, startPlan } from './support.js';

const ann = { user: { id: 'ann' } };
const byUser = (limit: number, more = {}) => perMinute(limit, { key: 'user', ...more });

it('usage tells of each limit, with open estimates, overruns and blocks', async () => {
  const { limiter } = await startPlan([monthly(100), { key: 'user', concurrency: 2 }]);
  await limiter.reserve('plan', 'ann', { cost: 30 });
  await limiter.block('plan', 'ann', '1m', { only: ['plan-user-tokens-month'] });
  await limiter.recordUsage('plan', 'ann', { cost: 80 });
  expect(await limiter.usage('plan', ann)).toEqual([
    {
      name: 'plan-user-tokens-month',
      unit: 'tokens',
      limit: 100,
      used: 110,
      held: 30,
      remaining: 0,
      resetMs: 31 * DAY,
      blockedMs: 60_000,
    },
    expect.objectContaining({ unit: 'concurrency', limit: 2, used: 1, remaining: 1 }),
  ]);
});

it('a correction touches the units that its cost has, and never a slot', async () => {
  const { limiter, used } = await startPlan([
    byUser(99, { unit: 'input' }),
    byUser(99, { unit: 'output' }),
    byUser(99, { unit: 'requests' }),
    { key: 'user', concurrency: 2 },
  ]);
  await limiter.recordUsage('plan', 'ann', { cost: { input: '4.2', concurrency: 1, other: 1 } });
  expect(await used()).toEqual([5, 0, 0, 0]);
  await limiter.recordUsage('plan', 'ann', { cost: { output: 7, requests: 3 } });
  await limiter.refund('plan', 'ann', { cost: { input: 50, requests: 1 } });
  expect(await used()).toEqual([0, 7, 2, 0]);
  await expect(limiter.refund('plan', 'ann', { cost: 1 })).rejects.toThrow(
    'a record with the units',
  );
  await limiter.refund('plan', 'ann', { cost: 1, only: ['plan-user-output-60s'] });
  expect(await used()).toEqual([0, 6, 2, 0]);
});

describe('refund', () => {
  it('gives back at most what is used, and leaves no credit', async () => {
    const { limiter, used } = await startPlan(monthly(10));
    await limiter.consume('plan', 'ann', { cost: 4 });
    await limiter.refund('plan', 'ann', { cost: 9 });
    await limiter.consume('plan', 'ann', { cost: 2 });
    expect(await used()).toEqual([2]);
  });

  it("takes a sliding window's oldest charges first", async () => {
    const { limiter, clock, used } = await startPlan(byUser(10));
    await limiter.consume('plan', 'ann', { cost: 4 });
    clock.now += 30_000;
    await limiter.consume('plan', 'ann', { cost: 4 });
    await limiter.refund('plan', 'ann', { cost: 5 });
    clock.now += 30_000;
    expect(await used()).toEqual([3]);
  });

  it('leaves alone a window or a period that has moved past chargedAt', async () => {
    const { limiter, clock, used } = await startPlan([byUser(99), monthly(99)]);
    clock.now = APRIL + DAY;
    await limiter.consume('plan', 'ann', { cost: 50 });
    for (const [cost, time] of [
      [1, APRIL - 1],
      [2, APRIL],
      [4, clock.now],
    ]) {
      await limiter.refund('plan', 'ann', { cost, chargedAt: new Date(time) });
    }
    expect(await used()).toEqual([46, 44]);
  });

  it("leaves a 'global' limit alone, unless only names it or there is no caller", async () => {
    const all = monthly(99, { key: 'global', name: 'all' });
    const { limiter, factory, used } = await startPlan([monthly(99), all]);
    await limiter.recordUsage('plan', 'ann', { cost: 50 });
    await limiter.refund('plan', ann, { cost: 1 });
    await limiter.refund('plan', 'ann', { cost: 2, only: ['all'] });
    await factory.create('plan', all).refund({ cost: 4 });
    expect(await used()).toEqual([49, 44]);
  });
});

describe('an id', () => {
  it('takes effect once in 7 days, for a key or a request alike', async () => {
    const { limiter, clock, used, charges } = await startPlan(monthly(99));
    const id = new ObjectId();
    const record = (caller: any, given: any = id) =>
      limiter.recordUsage('plan', caller, { cost: 5, id: given });
    expect(
      await Promise.all([record('ann'), record(ann), record('ann', id.toHexString())]),
    ).toEqual([true, false, false]);
    clock.now += 7 * DAY - 1;
    expect(await record('ann')).toBe(false);
    expect([await used(), charges.length]).toEqual([[5], 1]);
    clock.now += 1;
    expect(await record('ann')).toBe(true);
  });

  it('belongs to the method, the policy and the caller', async () => {
    const { limiter, factory } = await startPlan(monthly(99));
    const options = { cost: 5, id: 1 };
    expect([
      await limiter.recordUsage('plan', 'ann', options),
      await limiter.refund('plan', 'ann', options),
      await limiter.recordUsage('plan', 'bob', options),
      await factory.create('other', monthly(99)).recordUsage('ann', options),
      await limiter.refund(['plan'], 'ann', { cost: 1, id: '1' }),
    ]).toEqual([true, true, true, true, false]);
  });

  it("belongs to the caller also where only a 'global' limit is named", async () => {
    const { limiter, used } = await startPlan([
      monthly(99),
      monthly(99, { key: 'global', name: 'all' }),
    ]);
    const record = (caller: any) =>
      limiter.recordUsage('plan', caller, { cost: 5, id: 1, only: ['all'] });
    expect([await record('ann'), await record('bob'), await record(ann)]).toEqual([
      true,
      true,
      false,
    ]);
    expect(await used()).toEqual([0, 10]);
  });

  it('outlasts the period, a reset, and a cost that no limit takes', async () => {
    const { limiter, clock, used } = await startPlan(monthly(99, { name: 'q' }));
    clock.now = APRIL - 1;
    const record = (id: string, cost: any) => limiter.recordUsage('plan', 'ann', { cost, id });
    expect([await record('a', 5), await record('b', { other: 1 })]).toEqual([true, true]);
    await limiter.reset('plan', 'ann', { only: ['q'] });
    clock.now = APRIL;
    expect([await record('a', 5), await record('b', { other: 1 })]).toEqual([false, false]);
    expect(await used()).toEqual([0]);
  });
});

it.each<[any, string]>([
  [undefined, 'The options must be an object'],
  [{}, 'cost must be'],
  [{ cost: -1 }, 'cost must be'],
  [{ cost: {} }, 'a record with a unit'],
  [{ cost: { tokens: 1, other: 'x' } }, "in the unit 'other'"],
  [{ cost: 1, id: '' }, 'id must be'],
  [{ cost: 1, id: null }, 'id must be'],
  [{ cost: 1, only: ['nope'] }, "has no limit 'nope'"],
  [{ cost: 1, only: 'q' }, 'only must be'],
  [{ cost: 1, chargedAt: MARCH }, 'chargedAt'],
  [{ cost: 1, chargedAt: new Date(NaN) }, 'chargedAt'],
])('the options %j reject, and change nothing', async (options, message) => {
  const { limiter, used, charges } = await startPlan(monthly(99, { name: 'q' }));
  await limiter.consume('plan', 'ann', { cost: 5 });
  const given = options && { id: 'once', ...options };
  await expect(limiter.recordUsage('plan', 'ann', given)).rejects.toThrow(message);
  await expect(limiter.refund('plan', 'ann', given)).rejects.toThrow(message);
  expect([await used(), charges.length]).toEqual([[5], 1]);
  expect(await limiter.refund('plan', 'ann', { cost: 1, id: 'once' })).toBe(true);
});

it('with the limits off there is no usage, and a correction does nothing', async () => {
  const { limiter } = await startPlan(monthly(1), { enabled: false });
  expect(await limiter.recordUsage('plan', ann, { cost: 5, id: 1 })).toBe(true);
  expect(await limiter.usage('plan', ann)).toEqual([]);
});
