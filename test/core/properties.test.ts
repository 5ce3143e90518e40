import fc from 'fast-check';
import { createLimiter } from 'nestjs-token-limiter/core';
import { describe, expect, it } from 'vitest';
import { ALGORITHMS, Model } from '../support/model.js';

const MAX_LIMIT = 10 ** 15 - 1;
const MAX_WINDOW = 366 * 86_400_000;

const upTo = (min: number, max: number) =>
  fc.oneof(
    fc.integer({ min, max: 20 }),
    fc.integer({ min, max: 5000 }),
    fc.integer({ min, max }),
    fc.integer({ min: max - 3, max }),
  );

const timelines = fc.tuple(upTo(0, MAX_LIMIT), upTo(1, MAX_WINDOW)).chain(([limit, windowMs]) => {
  const step = fc.oneof(
    fc.integer({ min: 0, max: 2 }),
    fc.integer({ min: 0, max: Math.ceil(windowMs / 20) }),
    fc.integer({ min: -Math.ceil(windowMs / 4), max: Math.ceil(windowMs / 2) }),
    fc.constantFrom(windowMs - 1, windowMs),
  );
  const cost = fc.oneof(
    fc.integer({ min: 0, max: 2 }),
    fc.integer({ min: 0, max: Math.ceil(limit / 8) }),
    fc.integer({ min: 0, max: limit + 1 }),
  );
  const calls = fc.array(fc.tuple(step, cost), { maxLength: 80, size: 'max' });
  return fc.tuple(
    fc.constant(limit),
    fc.constant(windowMs),
    fc.constantFrom(0, 1.8e12, 3.9e15),
    calls,
  );
});

describe.each(ALGORITHMS)('%s', (algorithm) => {
  it('decides as the brute-force model does, and its waits are true to the millisecond', () => {
    const agrees = fc.property(timelines, ([limit, windowMs, start, calls]) => {
      const detailed = createLimiter(algorithm, limit, windowMs);
      const plain = createLimiter(algorithm, limit, windowMs);
      const model = new Model(algorithm, limit, windowMs);
      let now = start;
      for (const [step, cost] of calls) {
        now = Math.max(now + step, 0);
        const fits = model.fits(now, cost);
        if (fits) model.charge(now, cost);
        const { allowed, remaining, retryAfterMs, resetMs } = detailed.tryConsume('key', now, cost);

        expect([allowed, plain.allow('key', now, cost), remaining]).toEqual([
          fits,
          fits,
          model.remaining(now),
        ]);
        const isFirstFit = (wait: number, amount: number) =>
          model.fits(now + wait, amount) && (wait === 0 || !model.fits(now + wait - 1, amount));
        expect(isFirstFit(resetMs, limit)).toBe(true);
        if (allowed || cost > limit) expect(retryAfterMs).toBe(allowed ? 0 : Infinity);
        else expect(isFirstFit(retryAfterMs, cost)).toBe(true);
      }
    });
    fc.assert(agrees, { seed: 2027, numRuns: 400 });
  });
});
