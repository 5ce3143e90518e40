import * as current from 'nestjs-token-limiter';
import { beforeAll, describe, expect, it } from 'vitest';
import { fakeClock } from '../support/app.js';
import { perMinute } from '../support/controllers.js';
import { loadRelease } from '../support/released-package.mjs';
import {
  ALERTS,
  type Feature,
  QUOTAS,
  suitedTo,
  WINDOWS,
  without,
} from '../support/workload/features.js';
import { generateScenarios, SCENARIOS } from '../support/workload/generate.js';
import { playLongLog } from '../support/workload/long-log.js';
import { expectSamePlay } from '../support/workload/play.js';
import { reachOf } from '../support/workload/reach.js';
import { wholeDecision } from '../support/workload/stage.js';
import { grantAsReleased, optionsOn, startVersion } from './released-apps.js';
import { browse, shopOf } from './released-shop.js';
import { hasReleases, RELEASES } from './releases.js';
import { describeServers } from './support/backends.js';

/**
 * A rolling upgrade: a release and this code take turns on the same keys, with only the privileges
 * that the release asked for, and decide as the release does alone.
 */

const START = 1_800_000_000_000;
const canRun = hasReleases || Boolean(process.env.REQUIRE_SERVERS);

/**
 * A name, the features, and what each version must run into. A release need not see how a later
 * version keeps an open reservation on a quota or a change of anchor, so these have neither.
 */
const QUOTA_WORKLOADS = [
  [
    'quotas and ids',
    [...without(QUOTAS, 'changing anchors'), 'turns', 'prompt settles'],
    'othersIds',
  ],
  ['alerts', [...ALERTS, 'turns', 'prompt settles'], 'alerts'],
] satisfies [string, Feature[], keyof ReturnType<typeof reachOf>][];

describe.runIf(canRun).each(RELEASES)('beside $version', (release) => {
  const { hasQuotas, view = wholeDecision } = release;
  let released: any;
  beforeAll(async () => {
    released = await loadRelease(release);
  });

  describeServers(release.servers, (backend) => {
    const seed = release.servers.indexOf(backend.kind) + 1;
    let login: unknown;
    beforeAll(async () => {
      login = await grantAsReleased(release, backend);
    });

    const startAlone = (options: object, controllers?: any[]) =>
      // A quota needs a store to be named.
      startVersion(released, { ...options, store: new released.MemoryStore() }, controllers);
    const startShared = async (version: any, options?: object, controllers?: any[]) =>
      startVersion(
        version,
        { ...options, ...(await optionsOn(backend, version, login)) },
        controllers,
      );

    /** The release alone, and the two versions together. */
    async function startStages() {
      const [own, shared] = [fakeClock(START), fakeClock(START)];
      const together = [];
      for (const version of [released, current]) {
        together.push(await startShared(version, { clock: shared.read }));
      }
      return {
        reference: { processes: [await startAlone({ clock: own.read })], clock: own, view },
        tested: { processes: together, clock: shared, view },
      };
    }

    it(
      'decides as one version does on every operation',
      { timeout: SCENARIOS * 5000 },
      async () => {
        const features = suitedTo(backend.kind, [...WINDOWS, 'turns']);
        const scenarios = generateScenarios(seed, SCENARIOS, features);
        await expectSamePlay('policy', scenarios, await startStages());
      },
    );

    // Fewer would not have every kind of limit.
    const count = Math.max(Math.ceil(SCENARIOS * 0.4), 8);

    it.for(hasQuotas ? QUOTA_WORKLOADS : [])(
      'decides as one version does on %s, if calls are final and anchors fixed',
      { timeout: count * 10_000 },
      async ([name, wanted, aim]) => {
        const features = suitedTo(backend.kind, wanted);
        const scenarios = generateScenarios(seed, count, features);
        const played = await expectSamePlay(name, scenarios, await startStages());
        for (const [turn, version] of [release.version, 'this code'].entries()) {
          const reach = reachOf(played, turn);
          for (const what of ['admitted', 'refusedByQuota', aim] as const) {
            expect(reach[what], `${what} in ${version}`).toBeGreaterThan(0);
          }
        }
      },
    );

    it.runIf(hasQuotas)('shares a quota on which each has reservations open', async () => {
      const limiters = [];
      for (const version of [released, current]) {
        const { factory } = await startShared(version);
        limiters.push(factory.create('open', { key: 'user', limit: 100, period: 'lifetime' }));
      }
      const [before, after] = limiters;
      const usage = async () => [(await before.usage('ann'))[0], (await after.usage('ann'))[0]];
      const [estimate, hold] = [
        await before.reserve('ann', { cost: 30 }),
        await after.reserve('ann', { cost: 40 }),
      ];
      await after.reserve('ann', { cost: 20, id: 'job', holdFor: '1h' });
      expect(await usage()).toMatchObject([{ used: 30 }, { used: 90, held: 60 }]);
      await hold.settle(11);
      await estimate.settle(5);
      await after.settle('ann', { cost: 7, id: 'job' });
      expect(await usage()).toMatchObject([{ used: 23 }, { used: 23, held: 0 }]);
    });

    it('shares a long log', async () => {
      const { reference, tested } = await startStages();
      const expected = await playLongLog(reference, 1400, { refunds: hasQuotas });
      expect(await playLongLog(tested, 1400, { refunds: hasQuotas })).toEqual(expected);
    });

    it("shares slots and blocks by the server's clock", async () => {
      const policy = [{ key: 'user', concurrency: 2 }, perMinute(50, { key: 'user' })];
      const limiters = [];
      for (const version of [released, current]) {
        const { factory } = await startShared(version);
        limiters.push(factory.create('jobs', policy));
      }
      for (const [one, other] of [limiters, limiters.toReversed()]) {
        const held = [await one.reserve('ann'), await other.reserve('ann')];
        expect(await one.peek('ann')).toMatchObject({ allowed: false, degraded: false });
        for (const reservation of held) await reservation.cancel();
        await one.block('ann', '1h');
        expect((await other.peek('ann')).retryAfterMs).toBeGreaterThan(3_500_000);
        await other.reset('ann');
        expect(await one.peek('ann')).toMatchObject({ allowed: true, degraded: false });
      }
    });

    it('keeps the identity of inline, default, always and named budgets', async () => {
      const startShop = (version: any, isAlone = false) => {
        const shop = shopOf(version, hasQuotas);
        const options = { ...shop.options, clock: () => START };
        return isAlone
          ? startAlone(options, shop.controllers)
          : startShared(version, options, shop.controllers);
      };
      const alone = await startShop(released, true);
      const before = await startShop(released);
      const after = await startShop(current);

      const expected = await browse([alone.url, alone.url]);
      expect(expected.at(-3)).toMatchObject({ left: { 'plan-user-tokens-86400s': 865 } });
      expect(expected.at(-1)).toMatchObject({ path: 'login', status: 429 });
      expect(await browse([before.url, after.url])).toEqual(expected);
      expect([...before.logs.error, ...after.logs.error]).toEqual([]);
    });
  });
});
