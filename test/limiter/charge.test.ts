import { Logger } from '@nestjs/common';
import { MemoryStore, type RateLimitOptions, Reservation } from 'nestjs-token-limiter';
import { LlmCost } from 'nestjs-token-limiter/llm';
import { take } from 'rxjs';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import { drain } from '../llm/support/budget.js';
import { chat, countWords, final, piece, pieces, streamOf } from '../llm/support/chunks.js';
import { DAY, HOUR, proceed, skip, startPair, startProcess, stopTime } from '../outages/support.js';

const hourly = (limit: number, more = {}) => ({ key: 'user', limit, window: '1h', ...more }) as any;
const daily = (alertAt: number[], more = {}) =>
  ({ key: 'user', limit: 100, period: 'day', alertAt, ...more }) as any;

function watch(limiter) {
  const [charges, alerts]: any[][] = [[], []];
  limiter.charges$.subscribe(({ cost, estimated }) => charges.push({ ...cost, estimated }));
  limiter.events$.subscribe((event) => event.type === 'alert' && alerts.push(event));
  return {
    limiter,
    charges,
    alerts,
    shares: () => alerts.map(({ share }) => share),
    reserve: (cost?, policy = 'api') => limiter.reserve(policy, 'ann', { cost }),
    consume: (cost?, policy = 'api') => limiter.consume(policy, 'ann', { cost }),
    used: async () => (await limiter.usage('api', 'ann')).map(({ used }) => used),
  };
}

function spyOnErrors() {
  const spy = vi.spyOn(Logger.prototype, 'error');
  onTestFinished(() => spy.mockRestore());
  return spy;
}

async function inMemory(api, more: RateLimitOptions['policies'] = {}) {
  const clock = stopTime();
  const options = { store: new MemoryStore(), clock: clock.read, policies: { api, ...more } };
  const app = await startProcess(options);
  return { ...app, clock, ...watch(app.limiter) };
}

async function onServer(api) {
  const pair = await startPair({ api });
  return { ...pair, ...watch(pair.limiter) };
}

describe('an alert', () => {
  it('leaves out what other calls have only reserved, until they settle', async () => {
    const { reserve, consume, alerts } = await inMemory(daily([0.5]));
    const [first, second] = [await reserve(30), await reserve(30)];
    await consume(10);
    await first.settle(30);
    expect(alerts).toEqual([]);
    await second.settle(30);
    expect(alerts).toMatchObject([{ share: 0.5, used: 70, limit: 100, key: 'ann' }]);
  });

  it('comes when a reservation settles at its estimate after others have filled the quota', async () => {
    const { reserve, consume, shares } = await inMemory(daily([0.5]));
    const open = await reserve(20);
    await consume(35);
    expect(shares()).toEqual([]);
    await open.settle(20);
    expect(shares()).toEqual([0.5]);
  });

  it('does not come from a cancel', async () => {
    const { reserve, shares, limiter } = await inMemory(daily([0.5]), {});
    const [kept, cancelled] = [await reserve(40), await reserve(40)];
    await limiter.recordUsage('api', 'ann', { cost: 15 });
    await cancelled.cancel();
    expect(shares()).toEqual([]);
    await kept.settle(40);
    expect(shares()).toEqual([0.5]);
  });

  it("does not come from a cancel that finds another process's estimate", async () => {
    const { reserve, other, shares } = await onServer(daily([0.5]));
    const cancelled = await reserve(10);
    await other.reserve('api', 'ann', { cost: 60 });
    await cancelled.cancel();
    expect(shares()).toEqual([]);
  });

  it('comes after calls that an outage let through uncounted', async () => {
    const quota = daily([0.2, 0.5], { onStoreError: 'allow' });
    const { reserve, consume, shares, goDown, comeBack } = await onServer(quota);
    await consume(20);
    await goDown();
    await reserve(40);
    await consume(40);
    await comeBack();
    await consume(30);
    expect(shares()).toEqual([0.2, 0.5]);
  });

  it("is not held back by another quota's reservation, nor by yesterday's", async () => {
    const { reserve, consume, shares, clock } = await inMemory(daily([0.5]), {
      other: daily([0.9]),
    });
    await reserve(40);
    clock.now += DAY;
    await reserve(40, 'other');
    await consume(50);
    expect(shares()).toEqual([0.5]);
  });

  it("counts the settle of yesterday's call, and not today's calls that are open", async () => {
    const { reserve, shares, clock } = await inMemory(daily([0.5]));
    const old = await reserve(40);
    clock.now += DAY;
    const open = await reserve(60);
    await old.settle(40);
    expect(shares()).toEqual([]);
    await open.settle(10);
    expect(shares()).toEqual([0.5]);
  });

  it('comes for a reservation that is never settled, after an hour', async () => {
    const { limiter } = await startProcess({
      store: new MemoryStore(),
      clock: stopTime().read,
      policies: { api: daily([0.5]) },
    });
    const events: unknown[] = [];
    limiter.events$.subscribe((event) => events.push(event));
    await limiter.reserve('api', 'ann', { cost: 60 });
    await skip(HOUR - 1000);
    expect(events).toEqual([]);
    await skip(1000);
    expect(events).toMatchObject([{ type: 'alert', used: 60 }]);
  });

  it('is asked of a server once for each share, key and period', async () => {
    const { limiter, consume, shares, backend, clock } = await onServer(daily([0.2, 0.5]));
    let trips = 0;
    backend.travel = () => void (trips += 0.5);
    const tripsOf = async (cost: number) => {
      trips = 0;
      await consume(cost);
      return trips;
    };
    expect([await tripsOf(19), await tripsOf(1), await tripsOf(1)]).toEqual([1, 2, 1]);
    expect([await tripsOf(29), await tripsOf(1)]).toEqual([2, 1]);
    await limiter.consume('api', 'bob', { cost: 20 });
    clock.now += DAY;
    await consume(20);
    expect(shares()).toEqual([0.2, 0.5, 0.2, 0.2]);
  });

  it.each(['this', 'another'])('comes again after a reset by %s process', async (which) => {
    const quota = daily([0.5], { name: 'quota' });
    const { limiter, other, consume, shares } = await onServer(quota);
    await consume(50);
    await (which === 'this' ? limiter : other).reset('api', 'ann', { only: ['quota'] });
    if (which === 'another') await consume(1);
    await consume(50);
    expect(shares()).toEqual([0.5, 0.5]);
  });

  it('comes again after the memory store is cleared', async () => {
    const store = new MemoryStore();
    const options = { store, clock: stopTime().read, policies: { api: daily([0.5]) } };
    const { consume, shares } = watch((await startProcess(options)).limiter);
    await consume(50);
    store.clear();
    await consume(50);
    expect(shares()).toEqual([0.5, 0.5]);
  });

  it('waits for the server to be back', async () => {
    const quota = daily([0.5], { onStoreError: 'local' });
    const { consume, shares, goDown, comeBack } = await onServer(quota);
    await goDown();
    await consume(60);
    expect(shares()).toEqual([]);
    await comeBack();
    await consume(1);
    expect(shares()).toEqual([0.5]);
  });
});

describe('a reservation that stays open', () => {
  it('is emitted when it is the oldest of over 10,000, and not before', async () => {
    const { reserve, charges } = await inMemory(hourly(1e9));
    await (await reserve(5)).cancel();
    await (await reserve(6)).extend(1);
    for (let count = 1; count < 10_000; count++) await reserve(1);
    expect(charges).toEqual([]);
    await Promise.all([reserve(1), reserve(1)]);
    expect(charges.map(({ tokens }) => tokens).toSorted((a, b) => a - b)).toEqual([1, 7]);
  });

  it('is emitted after an hour, and then by how it changes', async () => {
    const { reserve, charges } = await inMemory(hourly(1000, { window: '1d' }));
    const [extended, cancelled, same] = [await reserve(100), await reserve(10), await reserve(1)];
    await skip(HOUR);
    await extended.extend(50);
    await extended.settle(30);
    await cancelled.cancel();
    await same.settle(1);
    expect(charges.map(({ tokens }) => tokens)).toEqual([100, 10, 1, 50, -120, -10]);
  });

  it('is emitted again if only one of its units changes', async () => {
    const { reserve, charges } = await inMemory(hourly(1000, { window: '1d' }));
    const reservation = await reserve({ tokens: 100, cents: 9 });
    await skip(HOUR);
    await reservation.settle({ tokens: 100, cents: 4 });
    expect(charges).toEqual([
      { tokens: 100, cents: 9, estimated: true },
      { tokens: 0, cents: -5, estimated: false },
    ]);
  });

  it('leaves no timer once it is settled, though its subscriber has gone', async () => {
    const options = { store: new MemoryStore(), clock: stopTime().read };
    const { limiter } = await startProcess({ ...options, policies: { api: hourly(1000) } });
    await limiter.consume('api', 'ann');
    const timers = vi.getTimerCount();
    const subscription = limiter.charges$.subscribe();
    const reservation = await limiter.reserve('api', 'ann');
    subscription.unsubscribe();
    await reservation.settle(1);
    expect(vi.getTimerCount()).toBe(timers);
  });

  it('is reported lost if it was made during an outage, while the app closed', async () => {
    const { limiter, reserve, goDown, close, lost } = await onServer(hourly(1000));
    await goDown();
    await reserve(100);
    // Closing emits the open reservations twice, and flushes after each time.
    limiter.charges$.pipe(take(2)).subscribe(() => setImmediate(() => reserve(7)));
    await close();
    expect(lost).toMatchObject([{ key: 'ann', cost: 114 }]);
  });

  it('reaches the server at closing with what it added during an outage', async () => {
    const { reserve, goDown, comeBack, close, stored } = await onServer(hourly(1000));
    const reservation = await reserve(100);
    await goDown();
    await reservation.extend(200);
    await comeBack();
    await close();
    expect((await stored()).used).toBe(300);
  });

  it.each([
    ['ann', 'api', 0],
    ['bob', 'api', 100],
    ['ann', 'other', 100],
  ])("from an outage, after a reset of %s's %s, delivers %d", async (caller, policy, left) => {
    const pair = await startPair({
      api: [hourly(1000), hourly(1000, { window: '1d' })],
      other: hourly(1000),
    });
    await pair.goDown();
    const reservation = await pair.limiter.reserve('api', 'ann', { cost: 100 });
    await pair.comeBack();
    await pair.limiter.reset(policy, caller);
    await reservation.settle(100);
    expect((await pair.stored()).used).toBe(left);
  });
});

describe('charges$', () => {
  it('has the units that no limit counts, and the amounts that limits rounded', async () => {
    const { consume, reserve, charges } = await inMemory(hourly(100));
    await consume({ tokens: 1.5, cents: 9 });
    await consume();
    await (await reserve({ tokens: 5, cents: 9 })).settle({ tokens: 2, cents: 4 });
    await (await reserve({ tokens: 5, cents: 9 })).cancel();
    await (await reserve(5)).settle(0);
    expect(charges).toEqual([
      { tokens: 2, cents: 9, estimated: false },
      { tokens: 1, estimated: false },
      { tokens: 2, cents: 4, estimated: false },
      { tokens: 0, estimated: false },
    ]);
  });

  it('has only named units where no limit takes a cost', async () => {
    const { consume, reserve, charges } = await inMemory(hourly(100, { unit: 'requests' }));
    const errors = spyOnErrors();
    await consume(5);
    await consume({ cents: 9 });
    await (await reserve({ cents: 7 })).cancel();
    expect(charges).toEqual([{ cents: 9, estimated: false }]);
    expect(errors).not.toHaveBeenCalled();
  });

  it('has the cost of a call that a dry run would have refused, and did not count', async () => {
    const { consume, reserve, charges, used } = await inMemory(hourly(10, { dryRun: true }));
    await consume(10);
    await consume();
    const reservation = await reserve(20);
    expect((await reservation.extend(5)).limits).toEqual([]);
    await reservation.settle(7);
    expect(charges.map(({ tokens }) => tokens)).toEqual([10, 1, 7]);
    expect(await used()).toEqual([10]);
  });

  it('has the cost of a call on a dry run during an outage', async () => {
    const { reserve, charges, goDown } = await onServer(hourly(10, { dryRun: true }));
    await goDown();
    for (const reservation of [await reserve(8), await reserve(8)]) {
      await reservation.extend(1);
    }
    await skip(HOUR);
    expect(charges.map(({ tokens }) => tokens)).toEqual([9, 8]);
  });

  it.each([
    ['that is less', 5000, { tokens: 5000, cents: 900 }],
    ['that is more', 1, { cents: 100 }],
  ])('has the dearer of a reservation and a guess %s, in every unit', async (_, tokens, cost) => {
    const llm = new LlmCost({ price: ({ output }) => ({ cents: output }) });
    const { reserve, charges } = await inMemory([hourly(10_000), hourly(9, { unit: 'requests' })]);
    async function* broken() {
      yield piece();
      throw new Error('Broken');
    }
    const stream = llm.track(broken(), await reserve({ tokens, cents: 900 }), chat());
    await expect(async () => [await stream.next(), await stream.next()]).rejects.toThrow('Broken');
    expect(charges).toMatchObject([{ ...cost, estimated: true }]);
  });
});

describe('a reservation', () => {
  it('is a Reservation, with one decision and one signal', async () => {
    const reservation = await (await inMemory(hourly(100))).reserve(30);
    expect(reservation).toBeInstanceOf(Reservation);
    expect(reservation.decision).toMatchObject({ allowed: true, remaining: 70 });
    expect(reservation.decision).toBe(reservation.decision);
    expect(reservation.signal).toBe(reservation.signal);
  });

  it('names the cost that was bad, and stays open', async () => {
    const { reserve, used } = await inMemory(hourly(100));
    const reservation = await reserve(30);
    await expect(reservation.settle(-1)).rejects.toThrow('The actual cost must be');
    await expect(reservation.extend(-1)).rejects.toThrow('The cost given to extend() must be');
    await expect(reservation.settle(10)).resolves.toBeUndefined();
    expect(await used()).toEqual([10]);
  });

  it('logs a settle that fails, and does not reject', async () => {
    const clock = vi.fn(stopTime().read);
    const options = { store: new MemoryStore(), clock, policies: { api: hourly(100) } };
    const reservation = await (await startProcess(options)).limiter.reserve('api', 'ann');
    const errors = spyOnErrors();
    clock.mockImplementationOnce(() => expect.unreachable('No time'));
    await reservation.settle(5);
    expect(errors.mock.calls).toEqual([
      [expect.stringMatching(/^Settling failed.*No time/), expect.anything()],
    ]);
  });

  it('asks nothing of a server to settle at its estimate', async () => {
    const { reserve, backend } = await onServer(hourly(100));
    const reservation = await reserve(30);
    backend.travel = vi.fn();
    await reservation.settle(30);
    expect(backend.travel).not.toHaveBeenCalled();
  });

  it('is corrected on a dry run, where an extension that would be refused counts nothing', async () => {
    const { reserve, used } = await inMemory(hourly(10, { dryRun: true }));
    const reservation = await reserve(8);
    await reservation.extend(5);
    await reservation.settle(9);
    expect(await used()).toEqual([9]);
  });

  it('stays one request while its stream grows', async () => {
    const llm = new LlmCost();
    const { reserve, used } = await inMemory([hourly(10_000), hourly(1, { unit: 'requests' })]);
    const request = chat({ max_tokens: 1 });
    const stream = llm.track(streamOf(pieces(50)), await reserve(1), request);
    expect((await drain(stream)).error).toBeUndefined();
    expect((await used())[1]).toBe(1);
  });

  it('can be extended after its stream has shrunk it', async () => {
    const llm = new LlmCost({ reserveAhead: 10, countTokens: countWords });
    const { reserve, used } = await inMemory(hourly(10_000));
    const reservation = await reserve(500);
    await llm.track(streamOf(pieces(5)), reservation, chat()).next();
    const [shrunk] = await used();
    expect(shrunk).toBeLessThan(500);
    await reservation.extend(50);
    expect(await used()).toEqual([shrunk + 50]);
  });

  it('ignores a settle or a cancel while its meter works out the price', async () => {
    let answer = (_price: object) => {};
    const llm = new LlmCost({ price: () => new Promise((resolve) => (answer = resolve as never)) });
    const { reserve, used } = await inMemory(hourly(1000));
    const reservation = await reserve(500);
    const tracking = llm.track(final(10, 5), reservation, chat());
    await proceed();
    await Promise.all([reservation.settle(1), reservation.cancel()]);
    await expect(reservation.extend(1)).rejects.toThrow('cannot be extended');
    expect(() => llm.track(streamOf([]), reservation, chat())).toThrow(
      'is settled already. Reserve for each call',
    );
    answer({ cents: 1 });
    await tracking;
    expect(await used()).toEqual([15]);
  });

  it('keeps what it holds if its price is bad, and frees its slot', async () => {
    const llm = new LlmCost({ price: () => ({ cents: -1 }) });
    const { reserve, used, charges } = await inMemory([
      hourly(1000),
      { key: 'user', concurrency: 1 },
    ]);
    await llm.track(final(10, 5), await reserve(500), chat());
    expect(await used()).toEqual([500, 0]);
    expect(charges).toEqual([{ tokens: 500, estimated: true }]);
  });

  it('shows its request to the price of its meter', async () => {
    const llm = new LlmCost({ price: (_usage, request) => ({ cents: request?.user.rate }) });
    const { limiter, charges } = await inMemory(hourly(1000));
    const reservation = await limiter.reserve('api', { user: { id: 'ann', rate: 3 } });
    await llm.track(final(10, 5), reservation, chat());
    expect(charges).toMatchObject([{ tokens: 15, cents: 3 }]);
  });

  it('starts no block when its stream is cut', async () => {
    const llm = new LlmCost();
    const { limiter, reserve } = await inMemory(hourly(30, { blockFor: '1d' }));
    const request = chat({ max_tokens: 1 });
    const reservation = await reserve(await llm.costOf(request));
    const { error } = await drain(llm.track(streamOf(pieces(50)), reservation, request));
    expect(error).toMatchObject({ status: 429 });
    expect((await limiter.usage('api', 'ann'))[0].blockedMs).toBe(0);
  });

  it('starts no block while it is open, extended or beside one that was cancelled', async () => {
    const api = hourly(3, { unit: 'tokens', count: 'failures', blockFor: '1d' });
    const { limiter, reserve } = await inMemory(api);
    const waitFor = async (cost: number) =>
      (await limiter.tryConsume('api', 'ann', { cost })).retryAfterMs;
    const [cancelled] = [await reserve(1), await reserve(1)];
    await cancelled.extend(1);
    expect(await waitFor(2)).toBe(HOUR);
    await cancelled.cancel();
    expect(await waitFor(3)).toBe(HOUR);
  });

  it('starts no block while its own failure is only assumed', async () => {
    const { limiter, reserve } = await inMemory(hourly(1, { count: 'failures', blockFor: '1d' }));
    const reservation = await reserve();
    expect((await limiter.tryConsume('api', 'ann')).retryAfterMs).toBe(HOUR);
    await reservation.settle(1);
    expect((await limiter.tryConsume('api', 'ann')).retryAfterMs).toBe(DAY);
  });
});
