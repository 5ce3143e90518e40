import { createLimiter } from 'nestjs-token-limiter/core';
import { describe, expect, it } from 'vitest';
import { ALGORITHMS } from '../support/model.js';

describe.each(ALGORITHMS)('%s', (algorithm) => {
  const verdicts = (limit: number, calls: [now: number, cost?: number][]) => {
    const limiter = createLimiter(algorithm, limit, 1000);
    return calls.map(([now, cost]) => limiter.allow('key', now, cost));
  };

  it('admits up to the limit, and again after the window', () => {
    expect(verdicts(3, [[0], [0], [0], [0], [1000, 3], [1000]])).toEqual([
      true,
      true,
      true,
      false,
      true,
      false,
    ]);
  });

  it('puts times 0 and 1000 in different windows, and 999 in the first', () => {
    expect(verdicts(1, [[0], [999], [1000]])).toEqual([true, false, true]);
  });

  it('charges nothing for a refusal', () => {
    expect(
      verdicts(100, [
        [0, 99],
        [0, 2],
        [0, 1],
      ]),
    ).toEqual([true, false, true]);
  });

  it('keeps 1,000 keys apart', () => {
    const limiter = createLimiter(algorithm, 1000, 1000);
    const keys = Array.from({ length: 1000 }, (_, index) => index);
    for (const key of keys) limiter.allow(`key ${key}`, 0, key);
    const left = keys.map((key) => limiter.tryConsume(`key ${key}`, 0, 0).remaining);
    expect(left).toEqual(keys.map((key) => 1000 - key));
  });

  it('grants nothing when the clock goes from 1000 to 500, and counts the wait from 500', () => {
    const limiter = createLimiter(algorithm, 1, 1000);
    expect(limiter.allow('key', 1000)).toBe(true);
    expect(limiter.tryConsume('key', 500)).toEqual({
      allowed: false,
      limit: 1,
      remaining: 0,
      resetMs: 1500,
      retryAfterMs: 1500,
    });
  });

  it('leaves no trace of a refusal at a later time', () => {
    expect(verdicts(1, [[0], [5000, 2], [500]])).toEqual([true, false, false]);
  });

  it('rounds a cost up, and lets a cost of 0 through a full key', () => {
    expect(
      verdicts(2, [
        [0, 0.1],
        [0, 1.5],
        [0, 1],
        [0, 0],
      ]),
    ).toEqual([true, false, true, true]);
  });

  it('tells "never" from "not yet"', () => {
    expect(createLimiter(algorithm, 5, 1000).tryConsume('key', 0, 6)).toEqual({
      allowed: false,
      limit: 5,
      remaining: 5,
      resetMs: 0,
      retryAfterMs: Infinity,
    });
    expect(createLimiter(algorithm, 0, 1000).tryConsume('key', 0).retryAfterMs).toBe(Infinity);
    expect(createLimiter(algorithm, 10 ** 15 - 1, 1).allow('key', 0, 1e300)).toBe(false);
  });

  it('takes 42 and "42" for one key', () => {
    const limiter = createLimiter(algorithm, 1, 1000);
    expect([limiter.allow(42, 0), limiter.allow('42', 0)]).toEqual([true, false]);
  });

  it.each([
    ['key', 0, -1, /cost must be a finite number from 0 up, but is -1/],
    ['key', 0, NaN, /cost/],
    ['key', 0, Infinity, /cost/],
    ['key', 0, '1', /cost/],
    ['key', 0, null, /cost/],
    ['key', NaN, 1, /now must be/],
    ['key', -1, 1, /now/],
    ['key', new Date(0), 1, /now/],
    [undefined, 0, 1, /key must be a string or a finite number/],
    [{}, 0, 1, /key/],
  ])('throws on (%o, %o, %o) and changes nothing', (key, now, cost, message) => {
    const limiter = createLimiter(algorithm, 1, 1000);
    expect(() => limiter.allow(key, now, cost)).toThrow(message);
    expect(() => limiter.tryConsume(key, now, cost)).toThrow(message);
    expect(limiter.allow('key', 0)).toBe(true);
  });
});

it('lets a fixed window pass twice its limit at a boundary, and a sliding window never', () => {
  const burst = (algorithm) => {
    const limiter = createLimiter(algorithm, 10, 1000);
    return [limiter.allow('key', 999, 10), limiter.allow('key', 1000, 10)];
  };
  expect(burst('fixed-window')).toEqual([true, true]);
  expect(burst('sliding-window')).toEqual([true, false]);
});

it('refills a bucket without drift', () => {
  const limiter = createLimiter('token-bucket', 3, 1000);
  limiter.allow('key', 0, 3);
  const times = Array.from({ length: 2000 }, (_, index) => index + 1);
  expect(times.filter((now) => limiter.allow('key', now))).toEqual([
    334, 667, 1000, 1334, 1667, 2000,
  ]);
});

it.each([
  ['leaky-bucket', 1, 1000, /algorithm must be 'sliding-window'/],
  ['constructor', 1, 1000, /algorithm/],
  ['fixed-window', -1, 1000, /limitPerWindow must be a whole number from 0 to 999999999999999/],
  ['fixed-window', 1.5, 1000, /limitPerWindow/],
  ['fixed-window', 10 ** 15, 1000, /limitPerWindow/],
  ['fixed-window', 1, 0, /windowMs/],
  ['fixed-window', 1, 366 * 86_400_000 + 1, /windowMs/],
])('refuses to make (%s, %s, %s)', (algorithm, limit, windowMs, message) => {
  expect(() => createLimiter(algorithm, limit, windowMs)).toThrow(message);
});
