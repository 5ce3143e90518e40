import { Controller, Get, UnauthorizedException } from '@nestjs/common';
import fc from 'fast-check';
import {
  type Algorithm,
  MemoryStore,
  RateLimit,
  type RateLimitOptions,
} from 'nestjs-token-limiter';
import { expect, it } from 'vitest';
import { fakeClock, startApp } from '../support/app.js';
import { ALGORITHMS } from '../support/model.js';
import {
  ALERTS,
  DISORDER,
  QUOTAS,
  suitedTo,
  WINDOWS,
  WORK_IDS,
} from '../support/workload/features.js';
import { generateScenarios, SCENARIOS } from '../support/workload/generate.js';
import { playLongLog } from '../support/workload/long-log.js';
import { expectSamePlay } from '../support/workload/play.js';
import { reachOf } from '../support/workload/reach.js';
import { startStage } from '../support/workload/stage.js';
import {
  ALL_SERVERS,
  describeClients,
  describeServers,
  storeOptions,
  type Target,
} from './support/backends.js';

/** Seeded sequences give on every shared store what they give in memory, field for field. */

/** One process in memory, and one on each of the targets. */
async function stagesOn(...targets: Target[]) {
  const shared = [];
  for (const target of targets) shared.push((await storeOptions(target)).options);
  return {
    reference: await startStage({ store: new MemoryStore() }),
    tested: await startStage(...shared),
  };
}

let nextSeed = 1;

describeClients(ALL_SERVERS, ({ kind, target }) => {
  const seed = nextSeed++;

  it(
    `decides as memory does on every operation (seed ${seed})`,
    { timeout: SCENARIOS * 5000 },
    async () => {
      const features = suitedTo(kind, [...WINDOWS, ...DISORDER]);
      const scenarios = generateScenarios(seed, SCENARIOS, features);
      await expectSamePlay('policy', scenarios, await stagesOn(target()));
    },
  );
});

describeServers(ALL_SERVERS, ({ kind, target }) => {
  const seed = ALL_SERVERS.indexOf(kind) + 1;
  // Fewer would not have every kind of limit.
  const count = Math.max(Math.ceil(SCENARIOS * 0.4), 8);

  it(
    `decides as memory does on quotas and corrections (seed ${seed})`,
    { timeout: count * 10_000 },
    async () => {
      const features = [QUOTAS, WORK_IDS, ALERTS].map((list) => suitedTo(kind, list));
      const scenarios = generateScenarios(seed, count, ...features);
      const reach = reachOf(await expectSamePlay('money', scenarios, await stagesOn(target())));
      for (const what of ['admitted', 'refusedByQuota', 'alerts', 'ownIds'] as const) {
        expect(reach[what], what).toBeGreaterThan(0);
      }
    },
  );
});

/** Logins that stay in flight, and so pending, until the sequence says how they end. */
async function playLogins(algorithm: Algorithm, options?: RateLimitOptions) {
  let entered: (end: (isGood: boolean) => void) => void;
  @Controller()
  class Login {
    @Get()
    @RateLimit('login')
    async login() {
      if (!(await new Promise((end) => entered(end)))) throw new UnauthorizedException();
    }
  }
  const clock = fakeClock();
  const common = { key: () => 'ann', window: '100s', algorithm, unit: 'requests' } as const;
  const login = [
    { ...common, name: 'failures', limit: 4, count: 'failures', blockFor: '30s' },
    { ...common, name: 'successes', limit: 9, count: 'successes', blockFor: '5s' },
  ] as const;
  const { get, limiter } = await startApp({
    controllers: [Login],
    options: { ...options, clock: clock.read, policies: { login } },
  });

  const inFlight: ((isGood: boolean) => Promise<unknown>)[] = [];
  const seen: unknown[] = [];
  for (const roll of fc.sample(fc.nat(99), { seed: 8, numRuns: 250, unbiased: true })) {
    clock.now += (roll % 7) * 900;
    if (roll < 50) {
      const admitted = new Promise<(isGood: boolean) => void>((resolve) => (entered = resolve));
      const response = get('/');
      const first = await Promise.race([admitted, response]);
      if (typeof first !== 'function') seen.push(first.body);
      else inFlight.push((isGood) => (first(isGood), response));
    } else await inFlight.splice(roll % inFlight.length, 1)[0]?.(roll % 3 === 0);
    seen.push(await limiter.peek('login', 'ann'));
  }
  await Promise.all(inFlight.map((end) => end(true)));
  return seen;
}

describeServers(['Redis', 'Valkey', 'PostgreSQL', 'SQLite'], ({ kind, target }) => {
  // Pages of level 3 need over 32,768 entries, and PostgreSQL takes a transaction for each.
  const entries = kind === 'Redis' ? 34_000 : 3300;

  it(`decides as memory does on a log of ${entries} entries`, async () => {
    const { reference, tested } = await stagesOn(target());
    expect(await playLongLog(tested, entries)).toEqual(await playLongLog(reference, entries));
  });

  it('decides as memory does when two apps share a long log', async () => {
    const where = target();
    const { reference, tested } = await stagesOn(where, where);
    expect(await playLongLog(tested, 1200)).toEqual(await playLongLog(reference, 1200));
  });

  it.each(ALGORITHMS)('counts outcomes and blocks as memory does on a %s', async (algorithm) => {
    const { options } = await storeOptions(target());
    const expected = await playLogins(algorithm);
    expect(expected).toContainEqual(expect.objectContaining({ statusCode: 429 }));
    expect(await playLogins(algorithm, options)).toEqual(expected);
  });
});
