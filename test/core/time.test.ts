import { createLimiter } from 'nestjs-token-limiter/core';
import { afterEach, beforeEach, describe, expect, it, onTestFinished, vi } from 'vitest';
import { ALGORITHMS } from '../support/model.js';

const HOUR = 3_600_000;

beforeEach(() => void vi.useFakeTimers());
afterEach(() => void vi.useRealTimers());

it('keeps time when it is loaded under fake timers that have no time origin, as in Jest 29', async () => {
  vi.stubGlobal('performance', { now: () => 0, timeOrigin: () => {} });
  onTestFinished(() => void vi.unstubAllGlobals());
  vi.setSystemTime(HOUR - 250);
  vi.resetModules();
  const loaded = await import('nestjs-token-limiter/core');
  const limiter = loaded.createLimiter('fixed-window', 1, HOUR);
  expect(limiter.allow('key')).toBe(true);
  expect(limiter.tryConsume('key')).toMatchObject({ allowed: false, retryAfterMs: 250 });
  vi.advanceTimersByTime(250);
  expect(limiter.allow('key')).toBe(true);
});

describe.each(ALGORITHMS)('%s', (algorithm) => {
  it.each([HOUR, -HOUR])('is not moved by a system clock that steps %i ms', (step) => {
    const limiter = createLimiter(algorithm, 1, 60_000);
    limiter.allow('key');
    const { retryAfterMs } = limiter.tryConsume('key');
    vi.setSystemTime(Date.now() + step);
    vi.advanceTimersByTime(retryAfterMs - 1);
    expect(limiter.allow('key')).toBe(false);
    vi.advanceTimersByTime(1);
    expect(limiter.allow('key')).toBe(true);
  });

  it('holds a key for all of a 366-day window', () => {
    const windowMs = 366 * 24 * HOUR;
    const limiter = createLimiter(algorithm, 1, windowMs);
    limiter.allow('key', 0);
    limiter.allow('other', windowMs - 1);
    vi.advanceTimersByTime(60_000);
    expect([limiter.allow('key', windowMs - 1), limiter.allow('key', windowMs)]).toEqual([
      false,
      true,
    ]);
  });

  it('frees no key early while a simulation stands still', () => {
    const limiter = createLimiter(algorithm, 1, 1000);
    limiter.allow('key', 0);
    vi.advanceTimersByTime(HOUR);
    expect(limiter.allow('key', 500)).toBe(false);
  });

  it.each([
    ['the built-in clock', () => undefined],
    ['Date.now()', () => Date.now()],
  ])('frees idle keys on one timer within 10 s of their window, given %s', (_, now) => {
    const limiter = createLimiter(algorithm, 1, 1000);
    for (let key = 0; key < 50_000; key++) limiter.allow(key, now());
    expect(vi.getTimerCount()).toBe(1);
    vi.advanceTimersByTime(11_000);
    // The timer runs for as long as any key is left.
    expect(vi.getTimerCount()).toBe(0);
  });

  it('keeps live keys right while most of their neighbours are freed', () => {
    const limiter = createLimiter(algorithm, 1000, 1000);
    const keys = Array.from({ length: 100_000 }, (_, key) => key);
    const isLive = (key: number) => key % 100 === 7;
    for (const key of keys) limiter.allow(key, isLive(key) ? 5000 : 0, 1 + (key % 999));
    limiter.allow('last', 5000);
    vi.advanceTimersByTime(11_000);
    const live = keys.filter(isLive);
    expect(live.map((key) => limiter.tryConsume(key, 5000, 0).remaining)).toEqual(
      live.map((key) => 999 - (key % 999)),
    );
    // A key that was still there would count this time as the one of its charge, and be short.
    expect(limiter.tryConsume(0, 0, 0).remaining).toBe(1000);
  });
});
