import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { fakeClock, startService } from '../support/app.js';
import { ALGORITHMS, Model } from '../support/model.js';

async function start(policy) {
  const clock = fakeClock();
  const limiter = (await startService({ clock: clock.read })).factory.create('p', policy);
  return {
    clock,
    limiter,
    reserve: (cost?) => limiter.reserve('key', { cost }),
    left: async () => (await limiter.peek('key')).limits.map(({ remaining }) => remaining),
  };
}

describe.each(ALGORITHMS)('on %s', (algorithm) => {
  const hundred = { algorithm, limit: 100, window: '1s' };

  it('admits two of five reservations of 40', async () => {
    const { reserve } = await start(hundred);
    const results = await Promise.allSettled(Array.from({ length: 5 }, () => reserve(40)));
    expect(results.filter(({ status }) => status === 'fulfilled')).toHaveLength(2);
  });

  it('refunds nothing to a later window, or to a key that was reset', async () => {
    const { reserve, left, clock, limiter } = await start(hundred);
    const old = await reserve(80);
    clock.now = 1000;
    const beforeReset = await reserve(30);
    await old.settle(20);
    expect(await left()).toEqual([70]);
    await limiter.reset('key');
    await reserve(50);
    await beforeReset.cancel();
    expect(await left()).toEqual([50]);
  });

  it('lets the first settle or cancel win', async () => {
    const { reserve, left } = await start(hundred);
    const reservation = await reserve(80);
    await expect(reservation.settle(-1)).rejects.toThrow(/actual cost/);
    await Promise.all([reservation.settle(30), reservation.cancel(), reservation.settle(5)]);
    expect(await left()).toEqual([70]);
    await expect(reservation.extend(1)).rejects.toThrow(/cannot be extended/);
  });

  it('charges an overrun past the limit, when it is settled', async () => {
    const { reserve, limiter, clock } = await start(hundred);
    const reservation = await reserve(10);
    clock.now = 1500;
    await reservation.settle(160);
    const waits = { 'fixed-window': 500, 'sliding-window': 1000, 'token-bucket': 510 };
    expect(await limiter.peek('key')).toMatchObject({
      remaining: 0,
      retryAfterMs: waits[algorithm],
    });
  });

  it('survives an overrun of any size', async () => {
    const { reserve, limiter } = await start({ algorithm, limit: 1, window: '366d' });
    for (const reservation of await Promise.all(Array.from({ length: 20 }, () => reserve(0))))
      await reservation.settle(1e308);
    expect(Number.isSafeInteger((await limiter.peek('key')).retryAfterMs)).toBe(true);
  });

  it('decides several units together, and counts requests until it is cancelled', async () => {
    const units = ['requests', 'input', 'output'].map((unit) => ({ ...hundred, unit }));
    const { reserve, left } = await start(units);
    const first = await reserve({ input: 10, output: 50 });
    expect((await first.extend({ input: 5, output: 51 })).allowed).toBe(false);
    expect((await first.extend({ input: 0, output: 20 })).allowed).toBe(true);
    expect(await left()).toEqual([99, 90, 30]);
    await expect(first.settle(3)).rejects.toThrow(/record/);
    await first.settle({ input: 25, output: 40 });
    expect(await left()).toEqual([99, 75, 60]);
    const second = await reserve({ input: 10, output: 10 });
    await second.extend({ input: 1, output: 1 });
    await second.cancel();
    expect(await left()).toEqual([99, 75, 60]);
  });

  it('gives back all of many reservations that are cancelled at once', async () => {
    const { reserve, left } = await start(hundred);
    const reservations = await Promise.all(Array.from({ length: 50 }, () => reserve(2)));
    for (const reservation of reservations) await reservation.cancel();
    expect(await left()).toEqual([100]);
  });

  const steps = fc.array(
    fc.record({
      verb: fc.constantFrom(
        'reserve',
        'reserve',
        'reserve',
        'consume',
        'extend',
        'settle',
        'settle',
        'cancel',
        'wait',
        'wait',
        'wait',
        'reset',
      ),
      amount: fc.nat(45),
      pick: fc.nat(),
    }),
    { maxLength: 120, size: 'max' },
  );

  it('makes no budget from nothing and leaks no slot, whatever the sequence', async () => {
    const clock = fakeClock();
    const { factory } = await startService({ clock: clock.read });
    const SLOTS = 12;
    const limiter = factory.create('p', [
      { algorithm, limit: 170, window: '700ms' },
      { concurrency: SLOTS },
    ]);
    let key = 0;
    const property = fc.asyncProperty(steps, async (sequence) => {
      key++;
      const model = new Model(algorithm, 170, 700);
      const open = [];
      let receipts = 0;
      // A bucket tells 8 charges apart. With more, a refund may be smaller than it could be.
      const isExact = () => algorithm !== 'token-bucket' || receipts <= 8;
      const expectFit = (allowed, fits) => expect(isExact() || !fits ? allowed : fits).toBe(fits);
      const charge = (amount) => (receipts++, model.charge(clock.now, amount));
      const held = () => open.filter(({ holdsSlot }) => holdsSlot).length;

      for (const { verb, amount, pick } of sequence) {
        const fits = model.fits(clock.now, amount);
        const chosen = open[pick % open.length];
        if (verb === 'wait') clock.now += amount * (pick % 9);
        else if (verb === 'reset' && amount < 15) {
          await limiter.reset(key);
          model.charges = [];
          receipts = 0;
          for (const each of open) each.holdsSlot = false;
        } else if (verb === 'consume') {
          const { allowed } = await limiter.tryConsume(key, { cost: amount });
          expectFit(allowed, fits && held() < SLOTS);
          if (allowed) model.charge(clock.now, amount);
        } else if (verb === 'reserve') {
          const reservation = await limiter.reserve(key, { cost: amount }).catch(() => undefined);
          expectFit(reservation !== undefined, fits && held() < SLOTS);
          if (reservation) open.push({ reservation, charges: [charge(amount)], holdsSlot: true });
        } else if (verb === 'extend' && chosen) {
          const { allowed } = await chosen.reservation.extend(amount);
          expectFit(allowed, fits);
          if (allowed) chosen.charges.push(charge(amount));
        } else if ((verb === 'settle' || verb === 'cancel') && chosen) {
          open.splice(open.indexOf(chosen), 1);
          await (verb === 'settle'
            ? chosen.reservation.settle(amount)
            : chosen.reservation.cancel());
          let actual = BigInt(verb === 'settle' ? amount : 0);
          for (const each of chosen.charges) {
            each.amount = each.amount < actual ? each.amount : actual;
            actual -= each.amount;
          }
          if (actual > 0n) charge(Number(actual));
        }
        const [tokens, slots] = (await limiter.peek(key)).limits;
        expect(slots.remaining).toBe(SLOTS - held());
        if (isExact()) expect(tokens.remaining).toBe(model.remaining(clock.now));
        else expect(tokens.remaining).toBeLessThanOrEqual(model.remaining(clock.now));
      }
    });
    await fc.assert(property, { seed: 11, numRuns: 400 });
  });
});

describe('a bucket of 100 a second', () => {
  const bucket = { algorithm: 'token-bucket', limit: 100, window: '1s' };

  it('does not refund what a full bucket would have spilled', async () => {
    const { reserve, left, clock, limiter } = await start(bucket);
    const reservation = await reserve(100);
    clock.now = 990;
    await limiter.consume('key', { cost: 99 });
    await reservation.settle(0);
    expect(await left()).toEqual([1]);
  });

  it('refunds everything to one that stayed far from full', async () => {
    const { reserve, left, clock, limiter } = await start(bucket);
    await limiter.consume('key', { cost: 50 });
    const reservation = await reserve(10);
    clock.now = 100;
    await reservation.cancel();
    expect(await left()).toEqual([60]);
  });
});

describe('a concurrency slot', () => {
  it('is held by reserve alone, until it is settled', async () => {
    const { reserve, limiter, clock } = await start({ concurrency: 1 });
    await limiter.consume('key');
    const reservation = await reserve();
    clock.now = 59 * 60_000;
    expect(await limiter.tryConsume('key')).toMatchObject({
      code: 'RATE_LIMITED',
      retryAfterMs: 1000,
      limits: [{ name: 'p-ip-concurrency', unit: 'concurrency', windowMs: 0 }],
    });
    await reservation.settle(0);
    expect((await reserve()).decision.remaining).toBe(0);
  });

  it('is freed after maxHold, and its holder can then free nobody else’s', async () => {
    const { reserve, left, clock } = await start({ concurrency: 1, maxHold: '5m' });
    const overdue = await reserve();
    clock.now = 300_000;
    await reserve();
    await overdue.cancel();
    expect(await left()).toEqual([0]);
  });
});
