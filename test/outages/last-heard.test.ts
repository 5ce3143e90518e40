import { describe, expect, it, vi } from 'vitest';
import { DAY, HOUR, POLICY, skip, startPair } from './support.js';

it('goes on refusing a spent caller and a blocked one, and starts a stranger empty', async () => {
  const { limiter, clock, consume, goDown } = await startPair();
  await limiter.consume('api', 'ann', { cost: 10 });
  await limiter.block('api', 'bob', '2h');
  clock.now += HOUR / 2;
  await goDown();
  expect([await consume('ann'), await consume('bob'), await consume('cat')]).toMatchObject([
    { allowed: false, degraded: true, retryAfterMs: HOUR / 2 },
    { allowed: false, degraded: true, retryAfterMs: 1.5 * HOUR },
    { allowed: true, degraded: true, remaining: 9 },
  ]);
});

it('does not deliver a block that it only heard of', async () => {
  const { limiter, other, consume, goDown, comeBack, stored } = await startPair();
  await limiter.block('api', 'ann', '2h');
  await goDown();
  await consume();
  await other.reset('api', 'ann');
  await comeBack();
  expect(await stored()).toMatchObject({ blockedMs: 0 });
});

it('carries on from when it heard, however the charges are spread', async () => {
  const { limiter, clock, peek, goDown } = await startPair({
    bucket: { ...POLICY, algorithm: 'token-bucket' },
  });
  await limiter.consume(['api', 'bucket'], 'ann', { cost: 10 });
  clock.now += HOUR / 2;
  await limiter.peek(['api', 'bucket'], 'ann');
  await goDown();
  expect(await peek()).toMatchObject({ remaining: 0, resetMs: HOUR / 2 });
  expect(await limiter.peek('bucket', 'ann')).toMatchObject({ remaining: 5 });
});

it.each([0, DAY])("counts another process's slots for 30 s, from time %i", async (time) => {
  const { other, clock, peek, goDown } = await startPair({ api: { key: 'user', concurrency: 1 } });
  clock.now = time;
  await other.reserve('api', 'ann');
  await peek();
  await goDown();
  clock.now += 29_999;
  expect(await peek()).toMatchObject({ allowed: false });
  clock.now += 1;
  expect(await peek()).toMatchObject({ allowed: true });
});

it("decides each limit by its own key, beside one whose onStoreError is 'allow'", async () => {
  const { limiter, goDown } = await startPair({
    lenient: { ...POLICY, onStoreError: 'allow' },
    more: POLICY,
  });
  await limiter.consume('api', 'ann', { cost: 4 });
  await goDown();
  const { limits } = await limiter.consume(['lenient', 'api', 'more'], 'ann');
  expect(limits.map(({ remaining }) => remaining)).toEqual([10, 5, 9]);
});

it('frees nothing locally for a charge from before a reset', async () => {
  const { limiter, other, peek, goDown } = await startPair();
  const old = await limiter.reserve('api', 'ann', { cost: 4 });
  await limiter.reset('api', 'ann');
  await other.consume('api', 'ann', { cost: 6 });
  await peek();
  await goDown();
  await old.cancel();
  expect(await peek()).toMatchObject({ remaining: 4 });
});

it("frees an earlier charge locally, whatever the server's clock says", async () => {
  const { limiter, peek, goDown } = await startPair({}, { clock: undefined });
  vi.setSystemTime(0);
  const [young, old] = [
    await limiter.reserve('api', 'ann', { cost: 4 }),
    await limiter.reserve('api', 'ann', { cost: 2 }),
  ];
  await skip(HOUR / 2);
  await limiter.consume('api', 'ann');
  await goDown();
  await young.cancel();
  expect(await peek()).toMatchObject({ remaining: 7 });
  await skip(HOUR / 2);
  await old.cancel();
  expect((await peek()).remaining).toBeLessThan(10);
});

describe('attempts that have failed', () => {
  const api = { ...POLICY, limit: 2, count: 'failures', blockFor: '2h' } as const;

  it.each(['before', 'during'])('%s the outage start a block', async (when) => {
    const { limiter, consume, goDown } = await startPair({ api });
    const attempts = [await limiter.reserve('api', 'ann'), await limiter.reserve('api', 'ann')];
    if (when === 'during') await goDown();
    for (const attempt of attempts) await attempt.settle(1);
    await goDown();
    expect(await consume()).toMatchObject({ retryAfterMs: 2 * HOUR, degraded: true });
  });

  it('start none while one is open, also after a refusal by the store', async () => {
    const { limiter, consume, goDown } = await startPair({ api });
    await (await limiter.reserve('api', 'ann')).settle(1);
    await limiter.reserve('api', 'ann');
    await expect(limiter.reserve('api', 'ann')).rejects.toMatchObject({ status: 429 });
    await goDown();
    expect(await consume()).toMatchObject({ retryAfterMs: HOUR, degraded: true });
  });
});

describe('a flood', () => {
  async function startFlood(api = {}) {
    const pair = await startPair({ api: { ...POLICY, ...api } }, { clock: undefined });
    const held = await pair.limiter.reserve('api', 'ann', { cost: 10 });
    const update = vi.spyOn(pair.backend, 'update');
    await pair.consume();
    await pair.consume();
    update.mockClear();
    return { ...pair, held, update };
  }

  it('is refused without the store for 50 ms, whatever only reads', async () => {
    const { limiter, consume, peek, update } = await startFlood({ onStoreError: 'deny' });
    await peek();
    await limiter.usage('api', 'ann');
    expect(await consume()).toMatchObject({ allowed: false, degraded: false });
    expect(update).toHaveBeenCalledTimes(2);
    vi.advanceTimersByTime(50);
    await consume();
    expect(update).toHaveBeenCalledTimes(3);
  });

  it('is repeated for a quota that is spent, but not for one that is only held', async () => {
    const api = { key: 'user', limit: 10, period: 'day' } as const;
    const { limiter, consume, backend } = await startPair({ api }, { clock: undefined });
    const asksAfterTwoRefusals = async () => {
      await consume();
      await consume();
      const travel = (backend.travel = vi.fn());
      expect(await consume()).toMatchObject({ allowed: false });
      return travel.mock.calls.length > 0;
    };
    const held = await limiter.reserve('api', 'ann', { cost: 10 });
    expect(await asksAfterTwoRefusals()).toBe(true);
    await held.settle(10);
    expect(await asksAfterTwoRefusals()).toBe(false);
  });

  it('ends with a refund', async () => {
    const { held, consume } = await startFlood();
    await held.cancel();
    expect(await consume()).toMatchObject({ allowed: true });
  });

  it('ends with a reset', async () => {
    const { limiter, consume } = await startFlood();
    await limiter.reset('api', 'ann');
    expect(await consume()).toMatchObject({ allowed: true });
  });

  it('ends when another call on its key is admitted', async () => {
    const { limiter, other, consume } = await startFlood();
    await other.reset('api', 'ann');
    await limiter.consume('api', 'ann', { cost: 2 });
    expect(await consume()).toMatchObject({ allowed: true });
  });

  it('does not hold up a call that waits its turn', async () => {
    const { limiter, other } = await startFlood();
    await other.reset('api', 'ann');
    expect(await limiter.tryConsume('api', 'ann', { maxWait: '1s' })).toMatchObject({
      allowed: true,
    });
  });
});

it("counts what was in use only until the server's reset, which our clock may put later", async () => {
  const { limiter, peek, goDown } = await startPair(
    { api: { ...POLICY, algorithm: 'fixed-window' } },
    { clock: undefined },
  );
  vi.setSystemTime(HOUR - 1);
  await limiter.consume('api', 'ann', { cost: 10 });
  await goDown();
  vi.advanceTimersByTime(1);
  expect(await peek()).toMatchObject({ remaining: 10, degraded: true });
});
