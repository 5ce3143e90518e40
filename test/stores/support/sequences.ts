import fc from 'fast-check';
import {
  type Limit,
  type LimiterFactory,
  RateLimitException,
  type Reservation,
} from 'nestjs-token-limiter';

export const ALGORITHMS = ['fixed-window', 'sliding-window', 'token-bucket'] as const;
export const MAX_LIMIT = 10 ** 15 - 1;
export const LONGEST_WINDOW_MS = 366 * 86_400_000;

const often = <T>(weight: number, arbitrary: fc.Arbitrary<T>) => ({ weight, arbitrary });
const rarely = fc.nat(4).map((value) => value === 0);
/** Thousandths of a limit or a window, so that one sequence suits small and huge ones. */
const share = (max: number) => fc.nat(max).map((value) => value / 1000);

const verbs = fc.oneof(
  often(5, fc.constant('tryConsume')),
  often(7, fc.constant('reserve')),
  often(7, fc.constant('settle')),
  often(3, fc.constant('extend')),
  often(2, fc.constant('cancel')),
  often(2, fc.constant('peek')),
  often(1, fc.constantFrom('reset', 'block', 'resize')),
);

const calls = fc.record({
  verb: verbs,
  caller: fc.constantFrom('ann', 'ann', 'ann', 'bob'),
  size: fc.oneof(often(8, share(120)), often(2, share(1200)), often(1, fc.constantFrom(0, 1))),
  pick: fc.nat(1000),
});

const steps = fc.record({
  /** A share of the first limit's window. The clock also stands still and goes back. */
  move: fc.oneof(
    often(3, fc.constant(0)),
    often(12, share(60)),
    often(1, fc.oneof(share(1500), fc.constant(1))),
    often(
      2,
      share(200).map((value) => -value),
    ),
  ),
  /** Made in one turn of the event loop. */
  calls: fc.oneof(
    often(12, fc.tuple(calls)),
    often(1, fc.array(calls, { minLength: 2, maxLength: 70, size: 'max' })),
  ),
});

const windows = fc.oneof(
  fc.constantFrom(1000, 60_000, LONGEST_WINDOW_MS),
  fc.integer({ min: 1, max: 100 }),
  fc.integer({ min: 1, max: LONGEST_WINDOW_MS / 1000 }).map((seconds) => seconds * 1000 - 1),
);

const amounts = fc.oneof(
  fc.integer({ min: 0, max: 30 }),
  fc.integer({ min: 100, max: 100_000 }),
  fc.constant(MAX_LIMIT),
  fc.integer({ min: 10 ** 12, max: MAX_LIMIT }),
);

const scenarios = fc.record({
  start: fc.constantFrom(0, 1_800_000_000_000),
  amount: amounts,
  windowMs: windows,
  limits: fc.array(
    fc.record({
      algorithm: fc.constantFrom(...ALGORITHMS),
      unit: fc.constantFrom('tokens', 'tokens', 'tokens', 'requests'),
      shrink: fc.constantFrom(1, 1, 2, 3),
      blocks: rarely,
      dryRun: rarely,
      isGlobal: rarely,
    }),
    { minLength: 1, maxLength: 3 },
  ),
  slots: fc.option(fc.integer({ min: 1, max: 6 }), { freq: 2 }),
  steps: fc.array(steps, { minLength: 60, maxLength: 60 }),
});

export type Scenario = typeof scenarios extends fc.Arbitrary<infer T> ? T : never;
type Call = Scenario['steps'][number]['calls'][number];

export const sampleScenarios = (seed: number, numRuns: number) =>
  fc.sample(scenarios, { seed, numRuns, unbiased: true });

export interface Stage {
  factory: LimiterFactory;
  clock: { now: number };
  /** Cluster charges different keys separately, which leaves traces that one step does not. */
  mixesKeys: boolean;
}

function policyOf(scenario: Scenario, amount: number, mixesKeys: boolean): Limit[] {
  const spanOf = (shrink: number) => `${Math.ceil(scenario.windowMs / shrink)}ms` as const;
  const limits: Limit[] = scenario.limits.map((limit, index) => ({
    name: `limit-${index}`,
    key: limit.isGlobal && mixesKeys ? 'global' : 'user',
    limit: limit.unit === 'requests' ? 12 : Math.ceil(amount / limit.shrink),
    window: spanOf(limit.shrink),
    algorithm: limit.algorithm,
    unit: limit.unit,
    dryRun: limit.dryRun,
    ...(limit.blocks && { blockFor: spanOf(7) }),
  }));
  // A longer hold is a lease, whose renewals follow timers and not this clock.
  const maxHold = `${Math.min(scenario.windowMs, 30_000)}ms` as const;
  return scenario.slots
    ? [...limits, { key: 'user', concurrency: scenario.slots, maxHold }]
    : limits;
}

/** Plays a scenario under a policy name, and gives all that a user could see of it. */
export async function play(scenario: Scenario, name: string, { factory, clock, mixesKeys }: Stage) {
  const limiterOf = (amount: number) => factory.create(name, policyOf(scenario, amount, mixesKeys));
  let limiter = limiterOf(scenario.amount);
  const open: { reservation: Reservation; isExtended: boolean }[] = [];

  const perform = async ({ verb, caller, size, pick }: Call, isAlone: boolean) => {
    const cost = Math.ceil(scenario.amount * size);
    const duration = `${Math.ceil((scenario.windowMs * (pick + 1)) / 5000)}ms` as const;
    if (verb === 'tryConsume' || verb === 'peek') return limiter[verb](caller, { cost });
    if (verb === 'reserve') return limiter.reserve(caller, { cost }).catch(decisionOfRefusal);
    if (verb === 'resize') {
      limiter = limiterOf(Math.ceil(scenario.amount * (1 - pick / 2000)));
      return undefined;
    }
    // What follows starts a few promise jobs after the call, so it has no fixed place in a burst.
    if (verb === 'reset') return isAlone && limiter.reset(caller);
    if (verb === 'block') return isAlone && limiter.block(caller, duration);
    const held = open[pick % open.length];
    if (!held || (!isAlone && (held.isExtended || verb === 'extend'))) return undefined;
    if (verb === 'extend') {
      held.isExtended = true;
      return held.reservation.extend(cost);
    }
    open.splice(open.indexOf(held), 1);
    return verb === 'cancel' ? held.reservation.cancel() : held.reservation.settle(cost);
  };

  const seen: unknown[] = [];
  clock.now = scenario.start;
  for (const [index, step] of scenario.steps.entries()) {
    clock.now = Math.max(clock.now + Math.ceil(step.move * scenario.windowMs), 0);
    const isAlone = step.calls.length === 1;
    const results = await Promise.all(step.calls.map((call) => perform(call, isAlone)));
    const answers = results.map((result) => {
      if (!result || !('settle' in result)) return result;
      open.push({ reservation: result, isExtended: false });
      return result.decision;
    });
    const after = await limiter.peek('ann', { cost: Math.ceil(scenario.amount / 2) });
    seen.push({ index, now: clock.now, answers, after });
  }
  return seen;
}

export function decisionOfRefusal(error: unknown) {
  if (error instanceof RateLimitException) return error.decision;
  throw error;
}
