import fc from 'fast-check';
import { afterEach, it, vi } from 'vitest';
import { COMMANDS } from './commands.js';
import { compareAfterClosing } from './compare.js';
import { Model, type Setup } from './model.js';
import type { LimitSpec } from './model-store.js';
import { Stage } from './stage.js';

/** Raise it, or change the seed, for a longer search. */
const RUNS = Number(process.env.MODEL_RUNS ?? 40);
const SEED = Number(process.env.MODEL_SEED ?? 1);

const counts = fc.constantFrom('all' as const, 'all', 'successes', 'failures');

const setups = (store: Setup['store'], subscribes: boolean): fc.Arbitrary<Setup> =>
  fc
    .record({
      isAmple: fc.boolean(),
      hasSkip: fc.boolean(),
      hasRate: fc.boolean(),
      hasSlots: fc.boolean(),
      isQuota: fc.boolean(),
      denies: fc.constantFrom(false, false, true),
      attemptsCount: counts,
      budgetCount: counts,
    })
    .map(({ isAmple, hasSkip, hasRate, hasSlots, isQuota, denies, ...chosen }) => {
      const scale = isAmple ? 1000 : 1;
      const limit = (name: string, unit: LimitSpec['unit'], amount: number, more = {}) =>
        ({ name, unit, limit: amount * scale, count: 'all', denies: false, ...more }) as LimitSpec;
      const alertAt = isQuota ? [0.125, 0.25, 0.5].map((share) => share / scale) : undefined;
      const limits = [
        limit('attempts', 'requests', 10, { count: chosen.attemptsCount }),
        limit('budget', 'tokens', 1600, { count: chosen.budgetCount, denies, alertAt }),
        ...(hasRate ? [limit('rate', 'tokens', 2000)] : []),
        ...(hasSlots ? [limit('slots', 'slots', 3)] : []),
      ];
      return { store, subscribes, hasSkip, isAmple, limits };
    });

afterEach(() => void vi.useRealTimers());

it.each([
  ['memory', true],
  ['memory', false],
  ['faulty', true],
  ['faulty', false],
] as const)(
  'calls pay what the manual says, on a %s store (subscriber: %s)',
  { timeout: RUNS * 2000 },
  async (store, subscribes) => {
    const commands = fc.commands(COMMANDS, { maxCommands: 200, size: 'max' });
    const property = fc.asyncProperty(
      setups(store, subscribes),
      commands,
      fc.scheduler(),
      async (setup, sequence, scheduler) => {
        vi.useRealTimers();
        vi.useFakeTimers({
          now: Date.UTC(2027, 0),
          toFake: ['setTimeout', 'clearTimeout', 'setInterval', 'clearInterval', 'Date'],
        });
        const [model, real] = [new Model(setup), new Stage(setup, scheduler)];
        await real.start();
        await fc.asyncModelRun(() => ({ model, real }), sequence);
        await compareAfterClosing(model, real);
        // Node keeps the parser of an open connection, and with it the whole app.
        for (const request of real.requests) request.leave();
        await real.proceed();
      },
    );
    // Mutation testing needs only to know that it fails, and shrinking takes long.
    const endOnFailure = process.env.STRYKER_MUTATOR_WORKER !== undefined;
    const bounds = { interruptAfterTimeLimit: 20_000 + RUNS * 50, markInterruptAsFailure: true };
    await fc.assert(property, {
      seed: SEED,
      numRuns: RUNS,
      unbiased: true,
      endOnFailure,
      ...bounds,
    });
  },
);
