import { MemoryStore } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { play, sampleScenarios } from '../stores/support/sequences.js';
import { fakeClock, startService } from '../support/app.js';

/** A subscriber sends every call the long way. */
async function startBothWays() {
  const clock = fakeClock();
  const [short, long] = await Promise.all([1, 2].map(() => startService({ clock: clock.read })));
  long.limiter.events$.subscribe();
  return { clock, factories: [short.factory, long.factory] };
}

describe('a policy of one limit, in memory', () => {
  it('decides the same whether or not anybody listens', async () => {
    const { clock, factories } = await startBothWays();
    for (const [index, sampled] of sampleScenarios(61, 40).entries()) {
      const scenario = { ...sampled, limits: sampled.limits.slice(0, 1), slots: null };
      const playOn = (factory: (typeof factories)[0]) =>
        play(scenario, `policy-${index}`, { factory, clock, mixesKeys: true });
      expect(await playOn(factories[0])).toEqual(await playOn(factories[1]));
    }
  });

  const CALLERS = [
    'ann',
    '',
    '::ffff:192.0.2.1',
    '192.0.2.1',
    '2001:db8::1',
    '2001:db8::2',
    7,
    '7',
  ];
  const OPTIONS = [
    undefined,
    null,
    {},
    { cost: '2' },
    { cost: -1 },
    { cost: 1000 },
    { cost: {} },
    { cost: { tokens: 3 } },
    { cost: { input: 3 } },
    { price: 1 },
    { signal: AbortSignal.abort('stopped') },
  ];

  it.each([
    { key: 'ip' },
    { key: 'user' },
    { key: 'global' },
    { key: () => 'unasked' },
    { unit: 'requests' },
  ] as const)('reads callers and options the same either way, for %o', async (fields) => {
    const { factories } = await startBothWays();
    const limiters = factories.map((factory) =>
      factory.create('api', { limit: 20, window: '1m', ...fields }),
    );
    const outcomes = new Set<string>();
    for (const verb of ['tryConsume', 'consume'] as const) {
      for (const caller of CALLERS) {
        for (const options of OPTIONS) {
          const [short, long] = await Promise.allSettled(
            limiters.map((limiter) => limiter[verb](caller, options as any)),
          );
          expect(short).toEqual(long);
          outcomes.add(short.status);
        }
      }
    }
    expect(outcomes.size).toBe(2);
  });

  it('keeps one budget for limiters of one name, after a reset has emptied it', async () => {
    const { factory } = await startService();
    const make = () => factory.create('api', { key: 'user', limit: 10, window: '1h' });
    const [first, second] = [make(), make()];
    await first.consume('ann');
    await first.reset('ann');
    await second.consume('ann', { cost: 4 });
    expect(await first.consume('ann')).toMatchObject({ remaining: 5 });
    expect(await second.consume('ann')).toMatchObject({ remaining: 4 });
  });

  it('starts anew when its store is cleared', async () => {
    const store = new MemoryStore();
    const { factory } = await startService({ store });
    const limiter = factory.create('api', { key: 'user', limit: 10, window: '1h' });
    await limiter.consume('ann', { cost: 4 });
    await limiter.consume('ann', { cost: 4 });
    store.clear();
    expect(await limiter.consume('ann')).toMatchObject({ remaining: 9 });
  });
});
