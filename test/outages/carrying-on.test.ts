import { Logger } from '@nestjs/common';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import { ALGORITHMS } from '../support/model.js';
import { DAY, HOUR, POLICY, startPair, UNAVAILABLE } from './support.js';

describe.each(ALGORITHMS)('%s', (algorithm) => {
  const policies = { api: { ...POLICY, algorithm } };

  it('counts what was in use until its reset', async () => {
    const { limiter, peek, clock, goDown, other } = await startPair(policies);
    await other.consume('api', 'ann', { cost: 7 });
    const { resetMs } = await peek();
    await goDown();
    expect(await peek()).toMatchObject({ remaining: 3, resetMs, degraded: true });
    clock.now += resetMs - 1;
    expect(await limiter.peek('api', 'ann', { cost: 10 })).toMatchObject({ retryAfterMs: 1 });
    clock.now += 1;
    expect(await peek()).toMatchObject({ remaining: 10, degraded: true });
  });

  it('delivers only the costs that are still in their window', async () => {
    const { limiter, clock, goDown, comeBack, lost, stored } = await startPair(policies);
    await goDown();
    await limiter.consume('api', 'ann', { cost: 5 });
    await limiter.consume('api', 'bob', { cost: 5 });
    clock.now += HOUR;
    await limiter.consume('api', 'ann', { cost: 2 });
    await limiter.consume('api', 'ann', { cost: 1 });
    await comeBack();
    expect([await stored(), await stored('api', 'bob')]).toMatchObject([{ used: 3 }, { used: 0 }]);
    expect(lost).toEqual([]);
  });

  it('frees nothing locally for the refund of a charge that has left its window', async () => {
    const { limiter, peek, clock, goDown } = await startPair(policies);
    const old = await limiter.reserve('api', 'ann', { cost: 4 });
    clock.now += HOUR / 4;
    await limiter.consume('api', 'ann', { cost: 6 });
    clock.now += (HOUR * 3) / 4;
    await limiter.consume('api', 'ann', { cost: 4 });
    const { remaining } = await peek();
    await goDown();
    await old.cancel();
    expect(await peek()).toMatchObject({ remaining, degraded: true });
  });
});

it('delivers an open local reservation when it closes, at its final cost', async () => {
  const { limiter, goDown, comeBack, lost, stored } = await startPair();
  await goDown();
  const [settled, cancelled] = [
    await limiter.reserve('api', 'ann', { cost: 4 }),
    await limiter.reserve('api', 'ann', { cost: 3 }),
  ];
  await settled.extend(2);
  await comeBack();
  expect(await stored()).toMatchObject({ used: 0 });
  await Promise.all([settled.settle(5), cancelled.cancel()]);
  expect(await stored()).toMatchObject({ used: 5 });
  expect(lost).toEqual([]);
});

it('delivers at shutdown a local reservation that nobody settled', async () => {
  const { limiter, close, goDown, comeBack, stored } = await startPair();
  await goDown();
  await limiter.reserve('api', 'ann', { cost: 4 });
  await comeBack();
  await close();
  expect(await stored()).toMatchObject({ used: 4 });
});

it('delivers a block that began locally, for the time that is left of it', async () => {
  const { limiter, consume, clock, goDown, comeBack, stored } = await startPair({
    api: { ...POLICY, blockFor: '2h' },
  });
  await limiter.consume('api', 'ann', { cost: 10 });
  await goDown();
  expect(await consume()).toMatchObject({ retryAfterMs: 2 * HOUR, degraded: true });
  clock.now += HOUR / 2;
  await comeBack();
  expect(await stored()).toMatchObject({ blockedMs: 1.5 * HOUR });
});

it('starts no block for attempts whose outcome is still open', async () => {
  const { limiter, consume, goDown, comeBack, stored } = await startPair({
    api: { ...POLICY, limit: 2, count: 'failures', blockFor: '2h' },
  });
  const attempts = [await limiter.reserve('api', 'ann'), await limiter.reserve('api', 'ann')];
  await goDown();
  expect(await consume()).toMatchObject({ allowed: false, retryAfterMs: HOUR });
  await Promise.all(attempts.map((attempt) => attempt.cancel()));
  await comeBack();
  expect(await stored()).toMatchObject({ used: 0, blockedMs: 0 });
});

it('changes nothing for a call by hand that it answers with a 503', async () => {
  const { limiter, peek, goDown, comeBack, stored } = await startPair();
  await goDown();
  await limiter.consume('api', 'ann', { cost: 4 });
  for (const call of [
    limiter.reset('api', 'ann'),
    limiter.block('api', 'ann', '1h'),
    limiter.usage('api', 'ann'),
    limiter.recordUsage('api', 'ann', { cost: 1 }),
    limiter.refund('api', 'ann', { cost: 1, id: 'once' }),
  ]) {
    await expect(call).rejects.toMatchObject(UNAVAILABLE);
  }
  expect(await peek()).toMatchObject({ remaining: 6, degraded: true });
  await comeBack();
  expect(await stored()).toMatchObject({ used: 4, blockedMs: 0 });
});

it('lets a reset overtake all that was held back, open reservations too', async () => {
  const { limiter, peek, goDown, comeBack, lost, stored } = await startPair();
  await goDown();
  // These are ahead of Ann in the queue, so hers is not among the first deliveries.
  for (let caller = 0; caller < 300; caller++) await limiter.consume('api', `caller-${caller}`);
  await limiter.consume('api', 'ann', { cost: 4 });
  const open = await limiter.reserve('api', 'ann', { cost: 5 });
  let resetting: Promise<void> | undefined;
  limiter.events$.subscribe(({ type }) => {
    if (type === 'store-up') resetting ??= limiter.reset('api', 'ann');
  });
  await comeBack();
  await resetting;
  await open.settle(3);
  await limiter.flush();
  expect(await stored()).toMatchObject({ used: 0 });
  expect(await stored('api', 'caller-299')).toMatchObject({ used: 1 });
  await goDown();
  expect(await peek()).toMatchObject({ remaining: 10, degraded: true });
  expect(lost).toEqual([]);
});

it("follows each limit's own onStoreError, and charges none beside a 'deny'", async () => {
  const { limiter, peek, goDown, comeBack, stored } = await startPair({
    strict: { ...POLICY, onStoreError: 'deny' },
    trial: { ...POLICY, onStoreError: 'deny', dryRun: true },
    lenient: { ...POLICY, limit: 1, onStoreError: 'allow' },
  });
  await goDown();
  await expect(limiter.consume(['api', 'strict'], 'ann')).rejects.toMatchObject(UNAVAILABLE);
  expect(await peek()).toMatchObject({ remaining: 10 });
  for (let call = 0; call < 3; call++) await limiter.consume(['api', 'trial', 'lenient'], 'ann');
  await comeBack();
  expect([await stored(), await stored('lenient')]).toMatchObject([{ used: 3 }, { used: 0 }]);
});

describe("a quota whose onStoreError is 'local'", () => {
  const quota = { key: 'user', limit: 10, period: 'day', onStoreError: 'local' } as const;

  it('carries on with its holds, and delivers each cost to the period in which it arrives', async () => {
    const { limiter, consume, clock, goDown, comeBack, stored } = await startPair({
      api: quota,
    });
    await limiter.consume('api', 'ann', { cost: 7 });
    clock.now += DAY - HOUR;
    await goDown();
    const yesterdays = await limiter.reserve('api', 'ann', { cost: 3 });
    expect(await consume()).toMatchObject({ allowed: false, retryAfterMs: 1000, degraded: true });
    expect(await limiter.peek('api', 'ann', { cost: 4 })).toMatchObject({ retryAfterMs: HOUR });
    clock.now += HOUR;
    expect(await limiter.consume('api', 'ann', { cost: 2 })).toMatchObject({ remaining: 5 });
    await yesterdays.settle(3);
    await comeBack();
    expect(await stored()).toMatchObject({ used: 5, held: 0 });
  });

  it('never forgets a lifetime', async () => {
    const { limiter, peek, clock, goDown, comeBack, stored } = await startPair({
      api: { ...quota, period: 'lifetime' },
    });
    await limiter.consume('api', 'ann', { cost: 7 });
    await goDown();
    await limiter.consume('api', 'ann', { cost: 2 });
    clock.now += 1000 * DAY;
    expect(await peek()).toMatchObject({ remaining: 1, degraded: true });
    await comeBack();
    expect(await stored()).toMatchObject({ used: 9 });
  });
});

it.each([
  [new Error('connect ECONNREFUSED'), 'connect ECONNREFUSED'],
  [Object.assign(new AggregateError([]), { code: 'ETIMEDOUT' }), 'ETIMEDOUT'],
])('is unhealthy while it is down, and logs the cause: %s', async (error, cause) => {
  const { limiter, backend, consume } = await startPair();
  const log = vi.spyOn(Logger.prototype, 'error');
  onTestFinished(() => log.mockRestore());
  expect(await limiter.health()).toEqual({ up: true });
  backend.travel = () => Promise.reject(error);
  await consume();
  expect(await limiter.health()).toEqual({ up: false, error });
  expect(log).toHaveBeenCalledWith(expect.stringContaining(cause));
});

it('admits a call that would raise an alert, and leaves the alert to the store', async () => {
  const { limiter, consume, goDown, comeBack } = await startPair({
    api: { key: 'user', limit: 10, period: 'day', onStoreError: 'local', alertAt: [0.5] },
  });
  const alerts: unknown[] = [];
  limiter.events$.subscribe((event) => event.type === 'alert' && alerts.push(event));
  await goDown();
  const log = vi.spyOn(Logger.prototype, 'error');
  onTestFinished(() => log.mockRestore());
  await limiter.consume('api', 'ann', { cost: 5 });
  expect([alerts, log.mock.calls]).toEqual([[], []]);
  await comeBack();
  await consume();
  await limiter.flush();
  expect(alerts).toMatchObject([{ used: 5 }]);
});

it('checks the store at start-up, and has no call wait for one that is down', async () => {
  const { backend, consume, goDown } = await startPair();
  expect(backend.records.size).toBe(1);
  await goDown();
  backend.state = 'silent';
  expect(await consume()).toMatchObject({ allowed: true, degraded: true });
});
