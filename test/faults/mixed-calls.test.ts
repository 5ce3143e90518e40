import { setTimeout as sleep } from 'node:timers/promises';
import type { ChargeEvent, LimiterService } from 'nestjs-token-limiter';
import { expect, it } from 'vitest';
import { ALL_SERVERS, type Backend, describeServers, startOn } from '../stores/support/backends.js';
import { seededRandom } from '../support/model.js';
import { Books, POLICIES, Traffic, WALLETS } from './mixed-calls-app.js';
import { type Route, routeTo } from './link-faults.js';

/** `SIMULATION_ROUNDS=100 SIMULATION_SEED=7` runs longer, and on other choices. */
const ROUNDS = Number(process.env.SIMULATION_ROUNDS ?? 6);
const SEED = Number(process.env.SIMULATION_SEED ?? 1);

const APPS = 3;
const CALLERS_PER_APP = 4;
const TIMEOUT_MS = 100;
const OPENING_BALANCE = 10_000_000;

/** A seed of its own for each actor, so that timing changes only how their choices interleave. */
function seedFor(...path: number[]) {
  return path.reduce((seed, step) => (seed * 7919 + step * 104_729) % 2_147_483_629, SEED) + 1;
}

async function startRun({ target }: Backend) {
  const where = target();
  const books = new Books();
  const { limiter } = await startOn(where, { policies: POLICIES });
  for (const wallet of WALLETS) {
    await limiter.recordUsage('wallet', wallet, { cost: OPENING_BALANCE });
    books.ledger.spend('wallet', wallet, OPENING_BALANCE);
  }
  return { where, books, auditor: limiter };
}

async function startTraffic(
  route: Route,
  books: Books,
  id: number[],
  storeTimeout: `${number}ms`,
  onCharge?: (charge: ChargeEvent) => void,
) {
  const app = await startOn(route.target, { policies: POLICIES, storeTimeout });
  if (onCharge) app.limiter.charges$.subscribe(onCharge);
  const traffic = new Traffic(app.limiter, books);
  const callers = Array.from({ length: CALLERS_PER_APP }, (_, caller) =>
    traffic.run(seedFor(...id, caller)),
  );
  return {
    ...app,
    shutDown: async () => {
      traffic.isStopped = true;
      await Promise.all(callers);
      await app.module.close();
    },
  };
}

/** One app's life: a fault in each round, and now and then a restart in the midst of one. */
async function live(route: Route, books: Books, id: number) {
  const random = seededRandom(seedFor(id));
  const start = (round: number) => startTraffic(route, books, [id, round], `${TIMEOUT_MS}ms`);
  let app = await start(0);
  for (let round = 1; round <= ROUNDS; round++) {
    await sleep(100 + random(200));
    const endFault = await route.faults[(id + round + random(2)) % route.faults.length](app.client);
    // A fault may outlast all patience, and so the flush of an app that shuts down.
    const lasting = sleep(random(8) === 0 ? TIMEOUT_MS * 12 : random(TIMEOUT_MS * 4)).then(
      endFault,
    );
    const restarts = random(4) === 0;
    await Promise.all([lasting, restarts && sleep(random(TIMEOUT_MS * 2)).then(app.shutDown)]);
    if (restarts) app = await start(round);
  }
  await expect.poll(() => app.limiter.health()).toEqual({ up: true });
  await app.shutDown();
}

/** The keys that hold what the ledger does not allow, once every adjustment has been answered. */
async function audit(auditor: LimiterService, books: Books) {
  await Promise.all(
    books.adjustments.map(({ method, key, cost, id }) =>
      auditor[method]('wallet', key, { cost, id }),
    ),
  );
  const found = await Promise.all(
    books.ledger.ranges.map(async (range) => {
      const [{ used }] = await auditor.usage(range.policy, range.key);
      return { ...range, used };
    }),
  );
  const unblocked = [];
  for (const key of books.blocked) {
    const [{ blockedMs }] = await auditor.usage('login', key);
    if (blockedMs === 0 && !books.lostBlocks.has(key)) unblocked.push(key);
  }
  const wrong = found.filter(({ used, least, most }) => used < least || used > most);
  return { found, faults: { wrong, unblocked, violations: books.violations } };
}

const NO_FAULTS = { wrong: [], unblocked: [], violations: [] };

describeServers(ALL_SERVERS, (backend) => {
  it(
    'keeps the ledger while links fail and apps shut down',
    { timeout: 60_000 + ROUNDS * 5000 },
    async () => {
      const { where, books, auditor } = await startRun(backend);
      const routes = await Promise.all(Array.from({ length: APPS }, () => routeTo(backend, where)));
      await Promise.all(routes.map((route, id) => live(route, books, id)));

      const { found, faults } = await audit(auditor, books);
      const exact = found.filter(({ least, most }) => least === most).length;
      if (process.env.SIMULATION_ROUNDS)
        console.info({ ...books.counts, keys: found.length, exact });
      expect(faults).toEqual(NO_FAULTS);
      // A run without outages, or one in which all is in doubt, would prove nothing.
      expect(books.counts.local).toBeGreaterThan(0);
      expect(exact).toBeGreaterThan(found.length / 5);
    },
  );

  it('emits on charges$ exactly what usage() shows, when nothing fails', async () => {
    const { where, books, auditor } = await startRun(backend);
    const emitted = new Map<string, number>(
      WALLETS.map((key) => [`wallet ${key}`, OPENING_BALANCE]),
    );
    const add = ({ cost, policies, key, request }: ChargeEvent) => {
      for (const policy of policies) {
        const name = `${policy} ${key ?? request?.user[policy === 'org' ? 'org' : 'id']}`;
        emitted.set(name, (emitted.get(name) ?? 0) + cost.tokens);
      }
    };
    const apps = [];
    for (let id = 0; id < APPS; id++) {
      apps.push(await startTraffic({ target: where, faults: [] }, books, [id], '20000ms', add));
    }
    await expect.poll(() => books.counts.calls).toBeGreaterThan(ROUNDS * 50);
    await Promise.all(apps.map(({ shutDown }) => shutDown()));

    const { found, faults } = await audit(auditor, books);
    expect(faults).toEqual(NO_FAULTS);
    expect(books.counts).toMatchObject({ local: 0, inDoubt: 0, lost: 0 });
    const metered = found.filter(({ policy }) => !['slots', 'tight', 'login'].includes(policy));
    const sums = metered.map(({ policy, key }) => emitted.get(`${policy} ${key}`) ?? 0);
    expect(sums).toEqual(metered.map(({ used }) => used));
  });
});
