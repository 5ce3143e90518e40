import { fork } from 'node:child_process';
import { once } from 'node:events';
import { expect, it, onTestFinished } from 'vitest';
import {
  ALL_SERVERS,
  DATABASES,
  describeServers,
  startOn,
  type Target,
} from './support/backends.js';
import { recordsOf } from './support/databases.js';
import { startProxy } from './support/proxy.js';

const SKEWS_MS = [-90_000, -30_000, 30_000, 90_000];
const DAY_MS = 86_400_000;
const LIMIT = 60;

/** Apps in processes of their own. The result gives them all a command, and collects the answers. */
async function startWorkers(targets: Target[]) {
  const workers = targets.map((target, index) => {
    const setup = JSON.stringify({ target, skewMs: SKEWS_MS[index] });
    const child = fork(new URL('support/quota-worker.mjs', import.meta.url), [setup], {
      execArgv: [],
    });
    const exited = once(child, 'exit');
    onTestFinished(async () => {
      child.kill('SIGKILL');
      await exited;
    });
    const next = async () => {
      const [answer] = await Promise.race([once(child, 'message'), exited]);
      if (child.exitCode !== null) throw new Error(`A worker ended with ${child.exitCode}`);
      return answer;
    };
    return { child, next };
  });
  await Promise.all(workers.map(({ next }) => next()));
  return (command: string, argument?: unknown) =>
    Promise.all(workers.map(({ child, next }) => (child.send([command, argument]), next())));
}

const sum = (numbers: number[]) => numbers.reduce((total, each) => total + each, 0);
const byPeriod = (counts: number[][]) => [0, 1].map((at) => sum(counts.map((each) => each[at])));

/** Poolers and forks of Redis run the same code as these. */
const KINDS = ALL_SERVERS.filter((kind) => !['PgBouncer', 'Sentinel', 'Valkey'].includes(kind));

/** What a client sends to make a write take effect. A Cluster or a file cannot be relayed. */
const WRITES: Record<string, RegExp> = {
  Redis: /evalsha/i,
  'Redis 6': /evalsha/i,
  PostgreSQL: /INSERT/,
  MariaDB: /INSERT/,
  MySQL: /INSERT/,
  MongoDB: /commitTransaction/,
};

describeServers(KINDS, (backend) => {
  const { kind, target } = backend;

  it('overspends no period and alerts once, in four processes whose clocks are a minute apart', async () => {
    const where = target();
    const ask = await startWorkers(SKEWS_MS.map(() => where));

    // The first period has to be spent before it ends, so a slow machine gets a longer one.
    for (let leadMs = 1000; ; leadMs *= 2) {
      const boundary = Date.now() + leadMs;
      const period = { every: 'day', anchor: new Date(boundary - 3 * DAY_MS).toISOString() };
      const limit = { key: 'user', limit: LIMIT, period, alertAt: [0.5, 0.9] };
      const race = { name: `plan-${leadMs}`, limit, caller: 'ann' };
      const before = await ask('race', race);
      if (Date.now() >= boundary) continue;

      const across = await ask('race', { ...race, untilNext: true });
      expect(Date.now()).toBeGreaterThanOrEqual(boundary);
      expect([byPeriod(before), byPeriod(across)]).toEqual([
        [LIMIT, 0],
        [0, LIMIT],
      ]);
      const alerts = (await ask('alerts'))
        .flat()
        .filter((alert) => alert.includes(`${race.name} `));
      expect(alerts.map((alert): string => alert.slice(-3)).toSorted()).toEqual([
        '0.5',
        '0.5',
        '0.9',
        '0.9',
      ]);
      return;
    }
  }, 120_000);

  it('applies each correction once, though four processes retry it through lost replies', async () => {
    const where = target();
    const write = WRITES[kind];
    const proxies = write ? await Promise.all(SKEWS_MS.map(() => startProxy(where.port))) : [];
    const ask = await startWorkers(
      SKEWS_MS.map((_, index) => ({ ...where, port: proxies[index]?.port ?? where.port })),
    );
    const limit = [
      { key: 'user', limit: 1e6, period: 'lifetime' },
      { key: 'user', limit: 1e6, window: '1h' },
    ] as const;

    let lostReplies = 0;
    let firsts = 0;
    for (let round = 0; round < 2; round++) {
      for (const proxy of proxies) proxy.at(write, () => (lostReplies++, 'lose-reply'));
      const corrections = Array.from({ length: 10 }, (_, job) => [
        job % 2 ? 'refund' : 'recordUsage',
        { cost: job % 2 ? 7 : 100, id: `job ${round} ${job >> 1}` },
      ]);
      firsts += sum(await ask('correct', { name: 'plan', limit, corrections }));
    }

    const { factory } = await startOn(where);
    const usage = await factory.create('plan', limit).usage('ann');
    expect(usage.map(({ used }) => used)).toEqual([930, 930]);
    // A call whose reply was lost learns from its retry only that the id is used.
    expect(firsts).toBeLessThanOrEqual(20);
    expect(firsts).toBeGreaterThanOrEqual(20 - lostReplies);
    expect(lostReplies).toBeGreaterThanOrEqual(write ? 2 : 0);
  }, 120_000);

  it('gives the last unit to one of two holds and two plain charges, in four processes', async () => {
    const where = target();
    const ask = await startWorkers(SKEWS_MS.map(() => where));
    const limit = { key: 'user', limit: 1, period: 'lifetime' } as const;
    const callers = Array.from({ length: 150 }, (_, index) => `caller-${index}`);
    expect(sum(await ask('grab', { name: 'plan', limit, callers }))).toBe(callers.length);
  }, 120_000);

  it('keeps every record of a global quota small, under 10,000 holds and 5,000 with ids', async () => {
    const where = target();
    const ask = await startWorkers(SKEWS_MS.map(() => where));
    const limit = { key: 'global', limit: 1e12, period: 'lifetime' } as const;
    await ask('hold', { name: 'plan', limit, plain: 2500, withIds: 1250 });

    const { factory, client } = await startOn(where);
    const usage = await factory.create('plan', limit).usage();
    expect(usage).toMatchObject([{ used: 15e9, held: 15e9 }]);

    const sizesOn = async (node: any) => {
      const keys: string[] = await node.keys(`*${where.space}*`);
      return Promise.all(keys.map((key) => node.strlen(key)));
    };
    const sizes = DATABASES.includes(kind)
      ? (await recordsOf(backend, where).all()).map(({ data }) => data.length)
      : (await Promise.all((client.nodes?.('master') ?? [client]).map(sizesOn))).flat();
    expect(sizes.length).toBeGreaterThan(5000);
    expect(Math.max(...sizes)).toBeLessThan(4096);
  }, 120_000);
});
