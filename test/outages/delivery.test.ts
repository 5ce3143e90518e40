import { describe, expect, it, vi } from 'vitest';
import { DAY, HOUR, POLICY, proceed, skip, START, startPair, TIMEOUT_MS } from './support.js';

const BLOCKING = { api: { ...POLICY, blockFor: '2h' } } as const;
const costsOf = (lost: { cost: number }[]) => lost.map(({ cost }) => cost).sort((a, b) => a - b);

/** An outage that has held back a cost of 7, a block, and a refund of 3. */
async function holdOneOfEach() {
  const pair = await startPair(BLOCKING);
  const { limiter } = pair;
  const earlier = await limiter.reserve('api', 'ann', { cost: 3 });
  await pair.goDown();
  await limiter.consume('api', 'ann', { cost: 7 });
  await pair.consume();
  await earlier.cancel();
  return pair;
}

describe('what an outage held back', () => {
  it('arrives ahead of a new call on its key', async () => {
    const { limiter, whenBack, comeBack, lost } = await holdOneOfEach();
    let usage: unknown;
    whenBack(() => (usage = limiter.peek('api', 'ann')));
    await comeBack();
    expect(await usage).toMatchObject({ retryAfterMs: 2 * HOUR, degraded: false });
    expect(await limiter.usage('api', 'ann')).toMatchObject([{ used: 7 }]);
    expect(lost).toEqual([]);
  });

  it('leaves no block on a quota after a reset', async () => {
    const { limiter, consume, goDown, comeBack, whenBack, stored } = await startPair({
      api: { key: 'user', limit: 1, period: 'day', onStoreError: 'local', blockFor: '2d' },
    });
    await goDown();
    await consume();
    await consume();
    whenBack(() => limiter.reset('api', 'ann'));
    await comeBack();
    expect(await stored()).toMatchObject({ used: 1, blockedMs: 0 });
  });

  it('is sent again if it was cut off before it could take effect', async () => {
    const { backend, whenBack, comeBack, stored, lost } = await holdOneOfEach();
    whenBack(() => (backend.state = 'down'));
    await comeBack();
    expect(await stored()).toMatchObject({ used: 3, blockedMs: 0 });
    await comeBack();
    expect(await stored()).toMatchObject({ used: 7, blockedMs: 2 * HOUR });
    expect(lost).toEqual([]);
  });

  it('is reported and not sent again if its reply is lost, but for a block', async () => {
    const { backend, other, whenBack, comeBack, stored, lost } = await holdOneOfEach();
    whenBack(() => (backend.state = 'losing'));
    await comeBack();
    await other.reset('api', 'ann');
    await comeBack();
    expect(await stored()).toMatchObject({ used: 0, blockedMs: 2 * HOUR });
    expect(costsOf(lost)).toEqual([-3, 7]);
  });

  it('is reported if its key cannot be read', async () => {
    const { backend, comeBack, lost } = await holdOneOfEach();
    for (const key of backend.records.keys()) backend.records.set(key, 'damaged');
    await comeBack();
    expect(costsOf(lost)).toEqual([-3, 0, 7]);
  });

  it('is reported at shutdown', async () => {
    const { close, lost } = await holdOneOfEach();
    await close();
    expect(costsOf(lost)).toEqual([-3, 0, 7]);
  });

  it('is not reported once it has run out', async () => {
    const { limiter, clock, goDown, consume, close, lost } = await startPair(BLOCKING);
    const earlier = await limiter.reserve('api', 'ann', { cost: 3 });
    await goDown();
    await limiter.consume('api', 'ann', { cost: 7 });
    await consume();
    await earlier.cancel();
    clock.now += 2 * HOUR;
    await close();
    expect(costsOf(lost)).toEqual([-3]);
  });

  it('is delivered by a flush, which does not wait for the next probe', async () => {
    const { limiter, backend, other } = await holdOneOfEach();
    backend.state = 'up';
    await limiter.flush();
    expect(await other.usage('api', 'ann')).toMatchObject([{ used: 7, blockedMs: 2 * HOUR }]);
  });

  it('keeps a flush waiting for a store that has just gone down', async () => {
    const { limiter, backend, other } = await holdOneOfEach();
    await skip(2 * TIMEOUT_MS);
    const flushing = limiter.flush();
    await proceed();
    await skip(TIMEOUT_MS / 2);
    backend.state = 'up';
    await flushing;
    expect(await other.usage('api', 'ann')).toMatchObject([{ used: 7 }]);
  });

  it('does not keep a flush waiting for a store that has long been down', async () => {
    const { limiter, lost } = await holdOneOfEach();
    await skip(10 * TIMEOUT_MS);
    await limiter.flush();
    expect(lost).toEqual([]);
  });

  it('does not keep a flush waiting once it has run out', async () => {
    const { limiter, clock, goDown, consume, backend } = await startPair(BLOCKING);
    await goDown();
    await limiter.consume('api', 'ann', { cost: 10 });
    await consume();
    clock.now += 2 * HOUR;
    backend.travel = vi.fn();
    await limiter.flush();
    expect(backend.travel).not.toHaveBeenCalled();
  });
});

it('has a flush wait for the calls that are under way', async () => {
  const { limiter, backend, consume } = await startPair();
  backend.travel = proceed;
  const answered = vi.fn();
  void consume().then(answered);
  await limiter.flush();
  expect(answered).toHaveBeenCalled();
});

it('delivers the settles and cancels of earlier charges, and counts them meanwhile', async () => {
  const { limiter, peek, goDown, comeBack, stored, lost } = await startPair();
  const small = await limiter.reserve('api', 'ann', { cost: 1 });
  const large = await limiter.reserve('api', 'ann', { cost: 6 });
  await goDown();
  await Promise.all([small.settle(3), large.cancel()]);
  expect(await peek()).toMatchObject({ remaining: 7, degraded: true });
  await comeBack();
  expect(await stored()).toMatchObject({ used: 3 });
  expect(lost).toEqual([]);
});

describe('a call whose reply is lost', () => {
  it('is not sent again', async () => {
    const { backend, consume, comeBack, stored, lost } = await startPair();
    backend.state = 'losing';
    expect(await consume()).toMatchObject({ remaining: 9, degraded: true });
    await comeBack();
    expect(await stored()).toMatchObject({ used: 1 });
    expect(lost).toEqual([]);
  });

  it.each([
    { ageMs: 0, costs: [-4] },
    { ageMs: HOUR, costs: [] },
  ])('cannot be refunded, which $ageMs ms later loses $costs', async ({ ageMs, costs }) => {
    const { limiter, backend, clock, lost } = await startPair();
    backend.state = 'losing';
    const reservation = await limiter.reserve('api', 'ann', { cost: 6 });
    clock.now += ageMs;
    await reservation.settle(2);
    expect(costsOf(lost)).toEqual(costs);
  });

  it('is not sent again limit by limit', async () => {
    const { limiter, backend, comeBack, stored } = await startPair({
      api: [POLICY, { ...POLICY, window: '1d' }],
    });
    const reservation = await limiter.reserve('api', 'ann', { cost: 2 });
    backend.state = 'losing';
    await reservation.settle(5);
    await comeBack();
    expect(await stored()).toMatchObject({ used: 5 });
  });

  it.each([2, 9])('is reported if it was a settle, at %i', async (actual) => {
    const { limiter, backend, comeBack, stored, lost } = await startPair();
    const reservation = await limiter.reserve('api', 'ann', { cost: 6 });
    backend.state = 'losing';
    await reservation.settle(actual);
    await comeBack();
    expect(await stored()).toMatchObject({ used: actual });
    expect(lost).toMatchObject([{ policy: 'api', key: 'ann', cost: actual - 6 }]);
  });
});

describe('a local reservation that was taken to be final after an hour', () => {
  async function expire() {
    const pair = await startPair({ api: { ...POLICY, window: '1d' } });
    await pair.goDown();
    const reservation = await pair.limiter.reserve('api', 'ann', { cost: 6 });
    await skip(HOUR);
    return { ...pair, reservation };
  }

  it('is lowered by a settle while it is still held', async () => {
    const { reservation, comeBack, stored, lost } = await expire();
    await reservation.settle(2);
    await comeBack();
    expect(await stored()).toMatchObject({ used: 2 });
    expect(lost).toEqual([]);
  });

  it.each([
    { ageMs: 0, costs: [-4] },
    { ageMs: DAY, costs: [] },
  ])(
    'cannot be lowered once it is sent, which $ageMs ms later loses $costs',
    async ({ ageMs, costs }) => {
      const { reservation, clock, comeBack, lost } = await expire();
      await comeBack();
      clock.now += ageMs;
      await reservation.settle(2);
      expect(costsOf(lost)).toEqual(costs);
    },
  );

  it.each([
    { laterMs: 0, used: 0, cost: -5 },
    { laterMs: 2 * HOUR, used: 1, cost: -6 },
  ])(
    'takes from a cost of $laterMs ms later only if they count as long',
    async ({ laterMs, used, cost }) => {
      const { reservation, clock, consume, goDown, comeBack, stored, lost } = await expire();
      await comeBack();
      await goDown();
      clock.now += laterMs;
      await consume();
      await reservation.cancel();
      await comeBack();
      expect(await stored()).toMatchObject({ used: 6 + used });
      expect(costsOf(lost)).toEqual([cost]);
    },
  );
});

describe('costs of different ages', () => {
  it.each([
    ['sliding-window', 6],
    ['fixed-window', 4],
    ['token-bucket', 1],
  ] as const)('each leave a %s in their own time', async (algorithm, used) => {
    const { limiter, clock, goDown, comeBack, stored } = await startPair({
      api: { ...POLICY, algorithm },
    });
    await goDown();
    for (const [minute, cost] of [
      [30, 3],
      [50, 2],
      [70, 1],
      [71, 3],
    ]) {
      clock.now = START + minute * 60_000;
      await limiter.consume('api', 'ann', { cost });
    }
    clock.now = START + 90 * 60_000;
    await comeBack();
    expect(await stored()).toMatchObject({ used });
  });

  it('share one refill of a bucket', async () => {
    const { limiter, clock, goDown, comeBack, stored } = await startPair({
      api: { ...POLICY, algorithm: 'token-bucket' },
    });
    await goDown();
    for (const cost of [8, 2]) {
      await limiter.consume('api', 'ann', { cost });
      clock.now += HOUR / 10;
    }
    await comeBack();
    expect(await stored()).toMatchObject({ used: 8 });
  });

  it('count from the later one where they are close', async () => {
    const { clock, consume, goDown, comeBack, stored } = await startPair();
    await goDown();
    await consume();
    clock.now += 1000;
    await consume();
    clock.now += HOUR - 1;
    await comeBack();
    expect(await stored()).toMatchObject({ used: 2 });
  });
});
