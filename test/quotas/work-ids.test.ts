import { hash } from 'node:crypto';
import { setImmediate } from 'node:timers/promises';
import { MemoryStore } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { MARCH, monthly, startPlan } from './support.js';

const job = { cost: 40, id: 'job', holdFor: '2h' };
const hourly = { key: 'user', limit: 100, window: '1h' };

describe('bad input changes nothing', () => {
  it.each([
    [{ holdFor: undefined }, 'id needs holdFor'],
    [{ id: undefined }, 'holdFor needs an id'],
    [{ id: '' }, 'id must be a string or a number'],
    [{ id: null }, 'id must be a string or a number'],
    [{ id: { job: 7 } }, 'id must be a string or a number'],
    [{ id: Number.NaN }, 'id must be a string or a number'],
    [{ holdFor: '8d' }, "holdFor must be at most '7d'"],
    [{ holdFor: 7200 }, 'holdFor is 7200, with no unit'],
    [{ holdFor: '0s' }, 'holdFor must be whole milliseconds'],
  ])('in a reserve with %j', async (change, message) => {
    const { limiter, used } = await startPlan(monthly(100));
    const reserving = limiter.reserve('plan', 'ann', { ...job, ...change } as any);
    await expect(reserving).rejects.toThrow(message);
    expect(await used()).toEqual([0]);
  });

  it.each([
    [{ cost: 5 }, 'id must be a string or a number'],
    [{ id: 'job' }, 'cost must be a finite number'],
    [{ id: 'job', cost: -1 }, 'cost must be a finite number'],
    [{ id: 'job', cost: { images: 1 } }, "in the unit 'tokens'"],
    [{ id: 'job', cost: 5, holdFor: '1h' }, 'holdFor'],
  ])('in a settle with %j', async (options, message) => {
    const { limiter, charges } = await startPlan(monthly(100));
    await limiter.reserve('plan', 'ann', job);
    await expect(limiter.settle('plan', 'ann', options as any)).rejects.toThrow(message);
    expect([await limiter.usage('plan', 'ann'), charges]).toMatchObject([
      [{ used: 40, held: 40 }],
      [],
    ]);
  });

  it.each([hourly, () => hourly])('on a policy with no quota', async (policy) => {
    const { limiter, used } = await startPlan(policy);
    const caller = { user: { id: 'ann' } };
    const message = "The policy 'plan' has no quota";
    await expect(limiter.reserve('plan', caller, job)).rejects.toThrow(message);
    await expect(limiter.settle('plan', caller, { cost: 1, id: 1 })).rejects.toThrow(message);
    expect(await used(caller)).toEqual([0]);
  });

  it('in a consume, which holds nothing', async () => {
    const { limiter, used } = await startPlan(monthly(100));
    await expect(limiter.consume('plan', 'ann', job)).rejects.toThrow("'id'");
    expect(await used()).toEqual([0]);
  });
});

it('an id is the same as a number, as text and as an ObjectId, and a global quota needs no caller', async () => {
  const { limiter } = await startPlan(monthly(100, { key: 'global' }));
  await limiter.reserve('plan', { cost: '40', id: 7, holdFor: ' 2 hours ' });
  expect(await limiter.settle('plan', { cost: 5, id: '7' })).toBe(true);
  expect(await limiter.settle('plan', { cost: 5, id: { toHexString: () => '7' } })).toBe(false);
  expect(await limiter.usage('plan')).toMatchObject([{ used: 5, held: 0 }]);
});

it.each([
  ['the module', monthly(100), { skip: ({ user }) => user.isStaff }],
  ['the quota', monthly(100, { skip: ({ user }) => user.isStaff }), {}],
  ['a policy function', ({ user }) => (user.isStaff ? [] : monthly(100)), {}],
  [
    'the quota of a policy function',
    () => [monthly(100, { skip: ({ user }) => user.isStaff }), hourly],
    {},
  ],
])('work for a caller whom %s exempts is neither held nor charged', async (_, plan, options) => {
  const { limiter, used } = await startPlan(plan, options);
  const staff = { user: { id: 'ann', isStaff: true } };
  await limiter.reserve('plan', staff, job);
  expect(await limiter.settle('plan', staff, { cost: 5, id: job.id })).toBe(true);
  expect((await used({ user: { id: 'ann' } }))[0]).toBe(0);
});

it('a dry run turns no id away, and counts it once', async () => {
  const { limiter, used } = await startPlan(monthly(100, { dryRun: true }));
  await limiter.reserve('plan', 'ann', job);
  await (await limiter.reserve('plan', 'ann', job)).settle(5);
  await (await limiter.reserve('plan', 'ann', job)).settle(6);
  expect(await used()).toEqual([5]);
});

it('a call waits for holds past their hint of a second, and goes when one is settled', async () => {
  const { limiter } = await startPlan(monthly(100));
  const first = await limiter.reserve('plan', 'ann', { cost: 90 });
  const second = limiter.reserve('plan', 'ann', { cost: 90, maxWait: '900ms' });
  await setImmediate();
  await first.settle(10);
  expect((await second).decision).toMatchObject({ allowed: true, remaining: 0 });
});

it('an id that the store knows does not wait behind a line', async () => {
  const { limiter, used } = await startPlan(monthly(100));
  const waiting = { ...job, maxWait: '1h' };
  await limiter.reserve('plan', 'ann', job);
  await limiter.settle('plan', 'ann', { cost: 1, id: 'done' });
  const first = await limiter.reserve('plan', 'ann', { cost: 50 });
  const large = limiter.reserve('plan', 'ann', { cost: 20, maxWait: '1h' });
  const small = limiter.reserve('plan', 'ann', { ...waiting, cost: 2, id: 'new' });
  await limiter.reserve('plan', 'ann', waiting);
  await expect(limiter.reserve('plan', 'ann', { ...waiting, id: 'done' })).rejects.toThrow(
    'settled',
  );
  expect(await used()).toEqual([91]);
  await Promise.all([first.cancel(), large, small]);
  expect(await used()).toEqual([63]);
}, 5000);

describe.each(['service', 'reservation'])('work on several quotas, settled by the %s,', (way) => {
  const everybody = monthly(10_000, { key: 'global', name: 'all' });
  const trial = monthly(10, { key: () => 'team', name: 'trial', dryRun: true });
  const seat = monthly(1000, { key: () => 'seat', name: 'seat' });
  const [ann, bob] = ['ann', 'bob'].map((id) => ({ user: { id } }));

  async function start(plan: unknown) {
    const started = await startPlan(plan);
    const { limiter } = started;
    /** Gives what settles it. */
    const begin = async (caller: object) => {
      const reservation = await limiter.reserve('plan', caller, job);
      return (cost: number) =>
        way === 'service'
          ? limiter.settle('plan', caller, { cost, id: job.id })
          : reservation.settle(cost);
    };
    return { ...started, begin };
  }

  it('is not billed what another caller paid under the same id', async () => {
    const { begin, charges } = await start([everybody, monthly(1000)]);
    const [settleAnn, settleBob] = [await begin(ann), await begin(bob)];
    await settleAnn(800);
    await settleBob(10);
    expect(charges.map(({ cost }) => cost.tokens)).toEqual([800, 10]);
    expect(charges[0].id).not.toBe(charges[1].id);
  });

  it.each([
    ['a dry run', [trial, monthly(1000)]],
    ['a global quota', [everybody, monthly(1000)]],
    ['a cap', [monthly(1000), seat]],
  ])('is told as the first time once %s has been added', async (_, later) => {
    let plan: unknown = monthly(1000);
    const { limiter, begin, charges, clock } = await start(() => plan);
    await (
      await begin(ann)
    )(300);
    [plan, clock.now] = [later, MARCH + 1];
    expect(await limiter.settle('plan', ann, { cost: 301, id: job.id })).toBe(false);
    const first = { id: charges[0].id, time: new Date(MARCH), cost: { tokens: 300 } };
    expect(charges).toMatchObject([first, first]);
  });

  it.each([[[trial]], [[monthly(1000), trial]]])(
    'is repeated at its cost, though a dry run would have refused it',
    async (plan) => {
      const { limiter, begin, charges } = await start(plan);
      await (
        await begin(ann)
      )(300);
      await limiter.settle('plan', ann, { cost: 300, id: job.id });
      expect(charges.map(({ cost }) => cost.tokens)).toEqual([300, 300]);
    },
  );
});

describe('a charge', () => {
  it('has the kind and the meta of its call, the time, and an id of its own', async () => {
    const { limiter, charges } = await startPlan(monthly(100));
    await limiter.consume('plan', 'ann', { cost: 1, meta: 'consume' });
    await limiter.tryConsume('plan', 'ann', { cost: 1, meta: 'tryConsume' });
    await (await limiter.reserve('plan', 'ann', { cost: 9, meta: 'reserve' })).settle(1);
    await limiter.settle('plan', 'ann', { cost: 1, id: 1, meta: 'settle' });
    await limiter.settle('plan', 'bob', { cost: 1, id: 1 });
    await limiter.recordUsage('plan', 'ann', { cost: 1, id: 1, meta: { job: 7 } });
    await limiter.refund('plan', 'ann', { cost: 1, id: 1, meta: 'refund' });
    expect(charges.map(({ kind, meta }) => [kind, meta])).toEqual([
      ['call', 'consume'],
      ['call', 'tryConsume'],
      ['call', 'reserve'],
      ['call', 'settle'],
      ['call', undefined],
      ['record', { job: 7 }],
      ['refund', 'refund'],
    ]);
    expect(new Set(charges.map(({ id }) => id)).size).toBe(7);
    for (const { id, time } of charges) {
      expect(id).toMatch(/^[\w-]{1,100}$/);
      expect(time).toEqual(new Date(MARCH));
    }
  });

  it('keeps the id that ledgers have stored, in any process and by either way of settling', async () => {
    const ids = [];
    for (const isByService of [true, false]) {
      const { limiter, charges } = await startPlan(monthly(100));
      const reservation = await limiter.reserve('plan', { user: { id: 'ann' } }, job);
      if (isByService) await limiter.settle('plan', 'ann', { cost: 5, id: job.id });
      else await reservation.settle(5);
      await limiter.recordUsage('plan', 'ann', { cost: 1, id: job.id });
      ids.push(charges.map(({ id }) => id));
    }
    const hashOf = (parts: unknown[]) => hash('sha256', `=${JSON.stringify(parts)}`, 'base64url');
    const expected = [
      hashOf(['call', ['policy plan', 'ann'], 'job']),
      hashOf(['record', ['plan'], ['ann'], 'job']),
    ];
    expect(ids).toEqual([expected, expected]);
  });
});

it('a memory store forgets its oldest ids once it is full, and says so', async () => {
  const { limiter, logs } = await startPlan(monthly(1000), {
    store: new MemoryStore({ maxKeys: 10 }),
  });
  const settle = (id: number) => limiter.settle('plan', 'ann', { cost: 1, id });
  for (let id = 0; id < 10; id++) await settle(id);
  expect([await settle(0), logs.warn]).toEqual([false, []]);
  await settle(10);
  expect([await settle(1), await settle(0)]).toEqual([false, true]);
  expect(logs.warn).toEqual([expect.stringContaining('Raise maxKeys')]);
});

it('a memory store frees the ids that have lapsed, and so does not fill up', async () => {
  const { limiter, logs, clock } = await startPlan(monthly(1000), {
    store: new MemoryStore({ maxKeys: 1500 }),
  });
  await limiter.settle('plan', 'ann', { cost: 1, id: 'kept' });
  for (let id = 0; id < 3000; id++, clock.now += 1000)
    await limiter.reserve('plan', 'ann', { id, holdFor: '1s' });
  const isFirst = await limiter.settle('plan', 'ann', { cost: 1, id: 'kept' });
  expect([isFirst, logs.warn]).toEqual([false, []]);
});
