import type { LimiterFactory, PolicyLimiter } from 'nestjs-token-limiter';
import { ALGORITHMS } from '../../support/model.js';

export const SECRET = 'sk-secret-caller';

/** Charges 1 in each of `count` milliseconds, so that each charge is an entry of its own. */
export async function fillLog(limiter: PolicyLimiter, clock: { now: number }, count: number) {
  for (let done = 0; done < count; done += 500) {
    const charge = () => (clock.now++, limiter.consume(SECRET));
    await Promise.all(Array.from({ length: Math.min(500, count - done) }, charge));
  }
}

/** Makes a store write and delete everything that it can. Gives whether it ever fell back. */
export async function useEverything(factory: LimiterFactory, clock: { now: number }) {
  const limiter = factory.create('secret-policy', [
    ...ALGORITHMS.map(
      (algorithm) =>
        ({ key: 'user', limit: 500, window: '1m', algorithm, name: algorithm }) as const,
    ),
    { key: 'user', concurrency: 5 },
  ]);
  const first = await limiter.reserve(SECRET, { cost: 5 });
  await fillLog(limiter, clock, 100);
  await first.settle(1);
  await limiter.reset(SECRET);
  await fillLog(limiter, clock, 150);
  clock.now += 59_900;
  const last = await limiter.reserve(SECRET);
  await limiter.block(`${SECRET}-2`, '1h');
  return { degraded: last.decision.degraded };
}
