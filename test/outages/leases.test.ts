import type { Duration } from 'nestjs-token-limiter';
import { expect, it, vi } from 'vitest';
import { POLICY, proceed, skip, startPair } from './support.js';

/** A process that holds one of Ann's slots. */
async function startHolding(maxHold?: Duration, concurrency = 1) {
  const pair = await startPair({ api: { key: 'user', concurrency, maxHold }, rate: POLICY });
  const tick = (ms: number) => {
    pair.clock.now += ms;
    vi.advanceTimersByTime(ms);
  };
  return {
    ...pair,
    tick,
    /** Counts the times from now on that a slot's key is written. */
    countWrites: () => {
      const set = vi.spyOn(pair.backend.records, 'set');
      set.mockClear();
      return () => set.mock.calls.length;
    },
    held: await pair.limiter.reserve(['api', 'rate'], 'ann'),
    taken: async () => (await pair.stored()).used,
    pass: async (seconds: number) => {
      for (let second = 0; second < seconds; second++) {
        tick(1000);
        await proceed();
      }
    },
  };
}

it('renews a slot every 9 s, and nothing else, until it is freed', async () => {
  const { countWrites, held, pass, taken, stored } = await startHolding();
  const writes = countWrites();
  await pass(44);
  expect(writes()).toBe(4);
  expect(await taken()).toBe(1);
  expect(await stored('rate')).toMatchObject({ resetMs: 3_600_000 - 44_000 });
  await held.settle(1);
  expect(await taken()).toBe(0);
  countWrites();
  await pass(10);
  expect(writes()).toBe(0);
});

it.each([10, 30, 40])(
  "frees it at a maxHold of %i s, and never the next holder's",
  async (seconds) => {
    const { countWrites, other, held, pass, taken } = await startHolding(`${seconds}s`);
    const writes = countWrites();
    await pass(seconds - 1);
    expect(await taken()).toBe(1);
    expect(writes() > 0).toBe(seconds > 30);
    await pass(1);
    await other.reserve('api', 'ann');
    await held.settle(1);
    expect(await taken()).toBe(1);
  },
);

it('frees only its own slot, and once, when maxHold is over', async () => {
  const { other, held, pass, taken } = await startHolding('40s', 2);
  await pass(36);
  await other.reserve('api', 'ann');
  await pass(4);
  expect(await taken()).toBe(1);
  await held.settle(1);
  expect(await taken()).toBe(1);
});

it('frees a slot that ends while its renewal is under way', async () => {
  const { backend, held, tick, pass, taken } = await startHolding();
  await pass(8);
  tick(1000);
  await held.settle(1);
  expect(await taken()).toBe(0);
  const update = vi.spyOn(backend, 'update');
  await pass(10);
  expect(update.mock.calls.flatMap(([keys]) => keys)).toEqual([]);
});

it('does not bring back a slot that was reset, even after an outage', async () => {
  const { other, pass, taken, goDown, comeBack } = await startHolding();
  await other.reset('api', 'ann');
  await pass(9);
  await goDown();
  await pass(9);
  await comeBack();
  expect(await taken()).toBe(0);
});

it("does not take the next holder's slot for its own after a reset", async () => {
  const { other, held, pass, taken } = await startHolding();
  await other.reset('api', 'ann');
  await other.reserve('api', 'ann');
  await pass(9);
  await held.settle(1);
  expect(await taken()).toBe(1);
});

it('stops renewing at shutdown', async () => {
  const { close, tick, pass, taken } = await startHolding();
  await pass(1);
  await close();
  await pass(28);
  expect(await taken()).toBe(1);
  tick(1000);
  expect(await taken()).toBe(0);
});

it.each([10, 50])(
  'holds a slot through an outage of %i s, and has it before any new call',
  async (seconds) => {
    const { held, pass, peek, taken, goDown, comeBack, whenBack, lost } = await startHolding();
    await goDown();
    await pass(seconds);
    expect(await peek()).toMatchObject({ allowed: false, degraded: true });
    let first: unknown;
    whenBack(() => (first = peek()));
    await comeBack();
    expect(await first).toMatchObject({ allowed: false, degraded: false });
    expect(await taken()).toBe(1);
    await pass(10);
    expect(await taken()).toBe(1);
    await held.settle(1);
    expect(await taken()).toBe(0);
    await pass(10);
    expect(await taken()).toBe(0);
    expect(lost).toEqual([]);
  },
);

it('takes its slot again from a store that comes back empty', async () => {
  const { backend, pass, taken, goDown, comeBack } = await startHolding();
  await goDown();
  await pass(9);
  backend.records.clear();
  await comeBack();
  expect(await taken()).toBe(1);
});

it('counts a slot twice for up to 30 s after a renewal that was never answered', async () => {
  const { backend, held, pass, peek, taken, comeBack, whenBack } = await startHolding(undefined, 5);
  backend.state = 'losing';
  await pass(9);
  let first: unknown;
  whenBack(() => (first = peek()));
  await comeBack();
  expect(await first).toMatchObject({ limits: [{ remaining: 3 }] });
  expect(await taken()).toBe(2);
  await pass(30);
  expect(await taken()).toBe(1);
  await held.settle(1);
  expect(await taken()).toBe(0);
});

it('takes it again when the store fails once more at that moment', async () => {
  const { backend, held, pass, peek, taken, goDown, comeBack } = await startHolding(undefined, 5);
  await goDown();
  await pass(40);
  const update = backend.update.bind(backend);
  const spy = vi
    .spyOn(backend, 'update')
    .mockImplementationOnce(update)
    .mockRejectedValueOnce(new Error('down'));
  await comeBack();
  spy.mockRestore();
  expect(await peek()).toMatchObject({ remaining: 4, degraded: true });
  expect(await taken()).toBe(0);
  await comeBack();
  expect(await taken()).toBe(1);
  await held.settle(1);
  expect(await taken()).toBe(0);
});

it('frees a slot locally that ends late in a long outage', async () => {
  const { held, pass, peek, goDown } = await startHolding();
  await goDown();
  await pass(50);
  await held.settle(1);
  expect(await peek()).toMatchObject({ allowed: true, degraded: true });
});

it('keeps a slot that it gave locally to itself', async () => {
  const { limiter, pass, peek, goDown, comeBack, close, stored } = await startHolding();
  await goDown();
  await limiter.reserve('api', 'bob');
  expect(await peek('bob')).toMatchObject({ allowed: false });
  await pass(9);
  await comeBack();
  await close();
  expect(await stored('api', 'bob')).toMatchObject({ used: 0 });
});

it('counts it twice also if that renewal had not been carried out', async () => {
  const { backend, pass, taken, comeBack } = await startHolding();
  await pass(8);
  const set = vi.spyOn(backend.records, 'set').mockImplementationOnce(() => {
    throw new Error('read ECONNRESET');
  });
  await pass(1);
  set.mockRestore();
  await comeBack();
  expect(await taken()).toBe(2);
});

it("renews and frees a slot whose onStoreError is 'deny' across an outage", async () => {
  const { limiter, clock, goDown, comeBack, stored } = await startPair({
    api: { key: 'user', concurrency: 2, onStoreError: 'deny' },
  });
  const [freed] = [await limiter.reserve('api', 'ann'), await limiter.reserve('api', 'ann')];
  await goDown();
  await freed.settle(1);
  clock.now += 20_000;
  await skip(20_000);
  await comeBack();
  expect(await stored()).toMatchObject({ used: 1 });
  clock.now += 20_000;
  expect(await stored()).toMatchObject({ used: 1 });
});

it('frees a slot together with the refund of another limit, ahead of the next call', async () => {
  const { held, peek, stored } = await startHolding();
  const [, next] = await Promise.all([held.cancel(), peek()]);
  expect(next).toMatchObject({ allowed: true });
  expect(await stored('rate')).toMatchObject({ used: 0 });
});

it('leaves a slot alone after an outage that fell between two renewals', async () => {
  const { countWrites, goDown, comeBack } = await startHolding();
  await goDown();
  const writes = countWrites();
  await comeBack();
  expect(writes(), 'the probe').toBe(1);
});
