import { describe, expect, it } from 'vitest';
import { POLICY, proceed, runTimers, startPair, TIMEOUT_MS, UNAVAILABLE } from './support.js';

const POLICIES = {
  trial: { ...POLICY, dryRun: true },
  lenient: { ...POLICY, onStoreError: 'allow' },
  more: POLICY,
} as const;

type Pair = Awaited<ReturnType<typeof startPair>>;

async function damage({ other, backend }: Pair, policy: string) {
  const before = new Map(backend.records);
  await other.consume(policy, 'ann');
  for (const [key, data] of backend.records)
    if (before.get(key) !== data) backend.records.set(key, 'damaged');
}

describe('a key that cannot be read', () => {
  async function startDamaged(policy: string) {
    const pair = await startPair(POLICIES);
    await damage(pair, policy);
    return pair;
  }

  it('gives its caller a 503 until it is reset, and nobody else', async () => {
    const { limiter, consume, stored } = await startDamaged('api');
    for (const policies of [['api'], ['api', 'more'], ['api', 'trial', 'lenient']]) {
      await expect(limiter.consume(policies, 'ann')).rejects.toMatchObject(UNAVAILABLE);
    }
    expect(await stored('more')).toMatchObject({ used: 0 });
    expect(await consume('bob')).toMatchObject({ allowed: true, degraded: false });
    await limiter.reset('api', 'ann');
    expect(await consume()).toMatchObject({ remaining: 9, degraded: false });
  });

  it.each([
    ['trial', 1],
    ['lenient', undefined],
  ])('of the limit %s leaves the others enforced', async (policy, lenientUse) => {
    const { limiter, stored } = await startDamaged(policy);
    const decision = await limiter.consume(['api', 'trial', 'lenient'], 'ann');
    expect(decision).toMatchObject({ degraded: true });
    expect(await stored()).toMatchObject({ used: 1 });
    if (lenientUse) expect(await stored('lenient')).toMatchObject({ used: lenientUse });
    await expect(limiter.usage(['api', policy], 'ann')).rejects.toMatchObject(UNAVAILABLE);
  });

  it('lets through, uncounted, a call that no limit has to stop', async () => {
    const { limiter } = await startDamaged('trial');
    expect(await limiter.consume('trial', 'ann')).toMatchObject({ limits: [{ remaining: 10 }] });
    const pair = await startDamaged('lenient');
    expect(await pair.limiter.consume(['trial', 'lenient'], 'ann')).toMatchObject({
      degraded: true,
    });
  });

  it.each([1, 7])('loses only its own part of a settle at %i', async (actual) => {
    const pair = await startPair(POLICIES);
    const reservation = await pair.limiter.reserve(['api', 'more'], 'ann', { cost: 4 });
    await damage(pair, 'more');
    await reservation.settle(actual);
    expect(await pair.stored()).toMatchObject({ used: actual });
    expect(pair.lost).toMatchObject([{ policy: 'more', cost: actual - 4 }]);
  });
});

it('gives a 503 for a call that a store keeps for ten times storeTimeout, and delivers a settle later', async () => {
  const { limiter, backend, consume, stored, lost } = await startPair(POLICIES);
  const reservation = await limiter.reserve(['api', 'more'], 'ann', { cost: 4 });
  const update = backend.update.bind(backend);
  let isLocked = true;
  backend.update = (keys, decide) =>
    isLocked && keys.length > 0 ? new Promise(() => {}) : update(keys, decide);
  const calls = Promise.allSettled([
    consume(),
    limiter.consume('lenient', 'ann'),
    reservation.settle(1),
  ]);
  await proceed();
  isLocked = false;
  await runTimers(10 * TIMEOUT_MS);
  expect(await calls).toMatchObject([
    { reason: UNAVAILABLE },
    { value: { degraded: true } },
    { status: 'fulfilled' },
  ]);
  expect(await stored()).toMatchObject({ used: 1 });
  expect(lost).toEqual([]);
});
