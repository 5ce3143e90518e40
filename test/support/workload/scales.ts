import fc from 'fast-check';

export const MAX_LIMIT = 10 ** 15 - 1;
export const HOUR_MS = 3_600_000;
export const LONGEST_WINDOW_MS = 366 * 24 * HOUR_MS;

export const often = <T>(weight: number, arbitrary: fc.Arbitrary<T>) => ({ weight, arbitrary });

/** The numbers of one scenario. They must suit each other, or all calls would fit, or none. */
export interface Scale {
  start: number;
  steps: number;
  longestBurst: number;
  /** Of the largest limit. */
  amount: number;
  limit: fc.Arbitrary<{ unit: string; limit: number; windowMs: number }>;
  cost: fc.Arbitrary<number>;
  blockMs: fc.Arbitrary<number>;
  forwardMs: fc.Arbitrary<number>;
  backMs: fc.Arbitrary<number>;
}

const amounts = fc.oneof(
  fc.integer({ min: 0, max: 30 }),
  fc.integer({ min: 31, max: 100_000 }),
  fc.constant(MAX_LIMIT),
  fc.integer({ min: 10 ** 12, max: MAX_LIMIT }),
);

const windows = fc.oneof(
  fc.constantFrom(1000, 60_000, LONGEST_WINDOW_MS),
  fc.integer({ min: 1, max: 100 }),
  fc.integer({ min: 101, max: 10_000_000 }),
  fc.integer({ min: 1, max: LONGEST_WINDOW_MS / 1000 }).map((seconds) => seconds * 1000 - 1),
);

const upTo = (percent: number, whole: number) =>
  fc.nat(percent * 10).map((thousandths) => Math.ceil(whole * (thousandths / 1000)));

/** From the least that a limit may be to the most, where arithmetic goes wrong. */
export const ANY_SCALE: fc.Arbitrary<Scale> = fc
  .tuple(fc.constantFrom(0, 1_800_000_000_000), amounts, windows)
  .map(([start, amount, windowMs]) => ({
    start,
    steps: 60,
    longestBurst: 70,
    amount,
    limit: fc.tuple(fc.nat(3), fc.constantFrom(1, 1, 2, 3)).map(([unit, shrink]) => ({
      unit: unit === 0 ? 'requests' : 'tokens',
      limit: unit === 0 ? 12 : Math.ceil(amount / shrink),
      windowMs: Math.ceil(windowMs / shrink),
    })),
    cost: fc.oneof(
      often(8, upTo(15, amount)),
      often(2, upTo(120, amount)),
      often(1, fc.constantFrom(0, amount)),
    ),
    blockMs: upTo(20, windowMs).map((ms) => Math.max(ms, 1)),
    forwardMs: fc.oneof(
      often(3, fc.constant(0)),
      often(12, upTo(6, windowMs)),
      often(1, fc.oneof(upTo(150, windowMs), fc.constant(windowMs))),
    ),
    backMs: upTo(20, windowMs),
  }));

/** Hours and days from near the end of a month, so that periods of every length end. */
export const CALENDAR_SCALE: Scale = {
  start: Date.parse('2027-01-27T00:00Z'),
  steps: 80,
  longestBurst: 7,
  amount: 300,
  limit: fc.record({
    unit: fc.constant('tokens'),
    limit: fc.integer({ min: 100, max: 300 }),
    windowMs: fc.constant(24 * HOUR_MS),
  }),
  cost: fc.oneof(often(5, fc.nat(40)), often(1, fc.nat(200))),
  blockMs: fc.constant(3 * HOUR_MS),
  forwardMs: fc.oneof(
    often(28, fc.constantFrom(0, 0, 0, 1, HOUR_MS)),
    often(6, fc.nat(9 * HOUR_MS)),
    often(1, fc.nat(400 * HOUR_MS)),
  ),
  backMs: fc.nat(HOUR_MS),
};
