import type { RateLimitOptions } from 'nestjs-token-limiter';
import { describe, expect, it, vi } from 'vitest';
import { DAY, HOUR, POLICY, START, startPair } from '../outages/support.js';

const QUOTA = { key: 'user', limit: 10, period: 'day' } as const;

const pass = (ms: number) => vi.setSystemTime(Date.now() + ms);

/** On records and by the server's clock, so that what is not written back is not there. */
const start = (policies?: RateLimitOptions['policies']) =>
  startPair(policies, { clock: undefined });

describe('several limits', () => {
  const policies = { small: { ...POLICY, limit: 1 }, trial: { ...POLICY, limit: 2, dryRun: true } };

  it('are charged all or none, and a dry run holds back only other dry runs', async () => {
    const { limiter } = await start({ ...policies, wide: { ...POLICY, dryRun: true } });
    for (let call = 0; call < 2; call++) await limiter.tryConsume(['api', 'small', 'trial'], 'ann');
    for (let call = 0; call < 3; call++) await limiter.consume(['api', 'trial', 'wide'], 'ann');
    const usage = await limiter.usage(['api', 'small', 'trial', 'wide'], 'ann');
    expect(usage.map(({ used }) => used)).toEqual([4, 1, 2, 1]);
  });

  it('start a block only where the cost does not fit', async () => {
    const { limiter, stored } = await start({ ...policies, api: { ...POLICY, blockFor: '2h' } });
    for (let call = 0; call < 2; call++) await limiter.tryConsume(['api', 'small'], 'ann');
    expect(await stored()).toMatchObject({ used: 1, blockedMs: 0 });
  });

  it('take a correction with an id once', async () => {
    const { limiter, stored } = await start();
    const record = () => limiter.recordUsage('api', 'ann', { cost: 12, id: 'a' });
    expect([await record(), await record()]).toEqual([true, false]);
    for (let call = 0; call < 2; call++) await limiter.refund('api', 'ann', { cost: 1, id: 'a' });
    expect(await stored()).toMatchObject({ used: 11, resetMs: HOUR });
  });
});

describe('a block', () => {
  it('lasts until the call would fit, is not renewed by refusals, and ends on time', async () => {
    const { limiter, consume, stored } = await start({ api: { ...POLICY, blockFor: '40m' } });
    await limiter.consume('api', 'ann', { cost: 10 });
    expect(await consume()).toMatchObject({ retryAfterMs: HOUR });
    pass(HOUR - 1);
    expect(await consume()).toMatchObject({ retryAfterMs: 1 });
    expect(await stored()).toMatchObject({ blockedMs: 1 });
    vi.advanceTimersByTime(1);
    expect(await consume()).toMatchObject({ allowed: true });
  });

  it('starts anew as the last one ends', async () => {
    const { limiter, consume } = await start({ api: { ...POLICY, blockFor: '2h' } });
    await limiter.recordUsage('api', 'ann', { cost: 10 });
    await limiter.block('api', 'ann', '1m');
    pass(60_000);
    expect(await consume()).toMatchObject({ retryAfterMs: 2 * HOUR });
  });

  it('starts for a cost of the whole limit, but not for one that can never fit', async () => {
    const { limiter, consume, stored } = await start({ api: { ...POLICY, blockFor: '2h' } });
    await consume();
    await limiter.tryConsume('api', 'ann', { cost: 11 });
    expect(await stored()).toMatchObject({ blockedMs: 0 });
    await limiter.tryConsume('api', 'ann', { cost: 10 });
    expect(await stored()).toMatchObject({ blockedMs: 2 * HOUR });
  });

  it('starts only once the failures that fill the limit are certain', async () => {
    const api = { ...POLICY, limit: 2, count: 'failures', blockFor: '2h' } as const;
    const { limiter, consume } = await start({ api });
    const [failed, open] = [
      await limiter.reserve('api', 'ann'),
      await limiter.reserve('api', 'ann'),
    ];
    await failed.settle(1);
    expect(await consume()).toMatchObject({ retryAfterMs: HOUR });
    await open.settle(1);
    expect(await consume()).toMatchObject({ retryAfterMs: 2 * HOUR });
  });

  it('does not last for a wait that never ends', async () => {
    const { limiter, consume, stored } = await start({
      api: { ...QUOTA, period: 'lifetime', blockFor: '1h' },
    });
    await limiter.consume('api', 'ann', { cost: 10 });
    expect(await consume()).toMatchObject({ retryAfterMs: Infinity });
    expect(await stored()).toMatchObject({ blockedMs: HOUR });
  });

  it('is never shortened, and a reset lifts it from a quota whose count stays', async () => {
    const { limiter, consume, stored } = await start({ api: QUOTA });
    await consume();
    await limiter.block('api', 'ann', '2h');
    await limiter.block('api', 'ann', '1h');
    expect(await consume()).toMatchObject({ allowed: false, retryAfterMs: 2 * HOUR });
    await limiter.reset('api', 'ann');
    expect(await stored()).toMatchObject({ used: 1, blockedMs: 0 });
  });
});

it('writes nothing for a call that changes nothing', async () => {
  const { limiter, backend, consume } = await start({ api: { ...POLICY, limit: 1 }, plan: QUOTA });
  const reset = await limiter.reserve('api', 'ann');
  await limiter.reset('api', 'ann');
  await consume();
  const writes = [vi.spyOn(backend.records, 'set'), vi.spyOn(backend.records, 'delete')];
  await reset.cancel();
  await consume();
  await limiter.consume('api', 'bob', { cost: 0 });
  await limiter.refund('api', 'bob', { cost: 1 });
  await limiter.reset('plan', 'bob');
  for (const write of writes) expect(write).not.toHaveBeenCalled();
});

it('suggests a wait of a second for a slot, unless there are none at all', async () => {
  const { limiter, consume, peek } = await start({
    api: { key: 'user', concurrency: 1 },
    closed: { key: 'user', concurrency: 0 },
  });
  expect(await peek()).toMatchObject({ allowed: true, resetMs: 0 });
  await limiter.reserve('api', 'ann');
  expect(await consume()).toMatchObject({ retryAfterMs: 1000, resetMs: 1000 });
  expect(await limiter.peek('closed', 'ann')).toMatchObject({ retryAfterMs: Infinity });
});

it('stops adding up where sums would no longer be exact', async () => {
  const { limiter, stored } = await start();
  for (let call = 0; call < 6; call++) await limiter.recordUsage('api', 'ann', { cost: 9e14 });
  expect(await stored()).toMatchObject({ used: 4e15 });
});

it.each([
  { more: {}, lastsMs: HOUR },
  { more: { algorithm: 'token-bucket', burst: 30 }, lastsMs: 3 * HOUR },
  { more: { algorithm: 'token-bucket', burst: 5 }, lastsMs: HOUR },
] as const)(
  'refunds by hand only a charge that still counts, with $more',
  async ({ more, lastsMs }) => {
    const { limiter, stored } = await start({ api: { ...POLICY, ...more } });
    const refund = (ageMs: number, cost: number) =>
      limiter.refund('api', 'ann', { cost, chargedAt: new Date(START - ageMs) });
    await limiter.consume('api', 'ann', { cost: 5 });
    await refund(lastsMs + 1, 1);
    await refund(lastsMs - 1, 2);
    expect(await stored()).toMatchObject({ used: 3 });
    await limiter.refund('api', 'ann', { cost: 1 });
    expect(await stored()).toMatchObject({ used: 2 });
  },
);

it('lets one process raise an alert, and not for a charge that is still open', async () => {
  const { limiter, other } = await start({ api: { ...QUOTA, alertAt: [0.5] } });
  const alerts: unknown[] = [];
  for (const { events$ } of [limiter, other])
    events$.subscribe((event) => event.type === 'alert' && alerts.push(event));
  const open = await limiter.reserve('api', 'ann', { cost: 4 });
  await limiter.consume('api', 'ann');
  await open.cancel();
  expect(alerts).toEqual([]);
  await limiter.consume('api', 'ann', { cost: 4 });
  await other.consume('api', 'ann');
  await Promise.all([limiter.flush(), other.flush()]);
  expect(alerts).toMatchObject([{ share: 0.5, used: 5 }]);
});

describe("after the server's clock has stepped back", () => {
  it('a window goes on from where it was', async () => {
    const { limiter, consume, stored } = await start({ wide: { ...POLICY, limit: 99 } });
    await limiter.consume('api', 'ann', { cost: 10 });
    pass(-DAY);
    expect(await consume()).toMatchObject({ retryAfterMs: HOUR });
    await limiter.refund('api', 'ann', { cost: 1, chargedAt: new Date() });
    expect(await stored()).toMatchObject({ used: 9 });
    pass(HOUR);
    await limiter.consume(['api', 'wide'], 'ann', { cost: 10 });
    expect(await stored()).toMatchObject({ used: 10 });
  });

  it("a quota's block ends with the period that the clock shows", async () => {
    const { limiter, consume, stored } = await start({ api: { ...QUOTA, blockFor: '1m' } });
    pass(HOUR);
    await limiter.consume('api', 'ann', { cost: 10 });
    pass(-2 * HOUR);
    expect(await consume()).toMatchObject({ retryAfterMs: DAY + HOUR });
    expect(await stored()).toMatchObject({ blockedMs: HOUR });
  });
});
