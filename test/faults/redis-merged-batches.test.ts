import { readFileSync } from 'node:fs';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import { Claim } from '../../lib/stores/claim.js';
import { connectionOf } from '../../lib/stores/redis/connection.js';
import { RedisDriver } from '../../lib/stores/redis/redis-driver.js';
import { Call, Delivery } from '../../lib/stores/shared/driver.js';
import { isInstalled, startCluster } from '../support/servers/index.mjs';
import {
  describeEveryClient,
  describeServers,
  startOn,
  storeOptions,
  type Target,
} from '../stores/support/backends.js';
import { POLICY } from '../stores/support/faults.js';
import { startProxy } from '../stores/support/proxy.js';
import { startMoving } from '../stores/support/resharding.js';

/** On a Cluster the batches of several slots travel to their node as one script. */

const LIMIT = 1_000_000;
const CALLERS = Array.from({ length: 60 }, (_, index) => `caller-${index}`);
/** A script that declares one key, its lane, and has more arguments than any other such script. */
const MERGED_BATCH = /\*\d\d\r\n\$7\r\nevalsha\r\n\$40\r\n\w+\r\n\$1\r\n1\r\n/i;

/** Returns once the app has found out that the nodes take merged batches. */
async function startApp(target: Target) {
  const policies = { api: { ...POLICY, limit: LIMIT } };
  const app = await startOn(target, { policies, onStoreError: 'deny', storeTimeout: '2s' });
  const usedByAll = async () =>
    (await Promise.all(CALLERS.map((caller) => app.limiter.peek('api', caller)))).map(
      ({ remaining }) => LIMIT - remaining,
    );
  await usedByAll();
  const consumeAll = () => Promise.all(CALLERS.map((caller) => app.limiter.consume('api', caller)));
  return { ...app, usedByAll, consumeAll };
}

/** Puts a relay before each node. Returns the options that lead either library through them. */
async function startRelays(nodes: any[]) {
  const relays = await Promise.all(nodes.map(({ port }) => startProxy(port)));
  const map = Object.fromEntries(
    nodes.map(({ host, port }, at) => [`${host}:${port}`, { host, port: relays[at].port }]),
  );
  return { relays, routing: { natMap: map, nodeAddressMap: map } };
}

async function scriptsRunOn(nodes: any[]) {
  const stats = await Promise.all(nodes.map((node) => node.command('INFO', 'commandstats')));
  return stats.reduce((sum, text) => sum + Number(/evalsha:calls=(\d+)/.exec(text)?.[1] ?? 0), 0);
}

describeEveryClient(['Cluster'], (backend) => {
  it('sends each node one script, on the keys that a lone call uses', async () => {
    const { nodes } = backend.server;
    const { limiter, consumeAll } = await startApp(
      backend.target({ clientOptions: { keyPrefix: 'app:' } }),
    );
    const before = await scriptsRunOn(nodes);
    await consumeAll();
    expect((await scriptsRunOn(nodes)) - before).toBe(nodes.length);
    for (const caller of CALLERS) {
      expect(await limiter.peek('api', caller)).toMatchObject({ remaining: LIMIT - 1 });
    }
  });
});

describeServers(['Cluster'], (backend) => {
  it('sends batches alone where a node would not refuse the keys of another', async () => {
    // A keyPrefix with a tag puts every key in one slot, so that none is refused.
    const { consumeAll, usedByAll } = await startApp(
      backend.target({ clientOptions: { keyPrefix: '{app}:' } }),
    );
    const before = await scriptsRunOn(backend.server.nodes);
    await consumeAll();
    expect((await scriptsRunOn(backend.server.nodes)) - before).toBeGreaterThan(50);
    expect(await usedByAll()).toEqual(CALLERS.map(() => 1));
  });

  it.each(['lose-request', 'lose-reply', 'none'] as const)(
    'applies nothing twice when a moving slot turns a merged batch back (fault: %s)',
    async (fault) => {
      const { nodes } = backend.server;
      const { relays, routing } = await startRelays(nodes);
      const where = backend.target({ clientOptions: routing });
      const { client, consumeAll, usedByAll, changes } = await startApp(where);
      await consumeAll();
      const { from, cancel } = await startMoving(nodes, where.space, 7);
      const evalsha = vi.spyOn(client, 'evalsha');
      if (fault !== 'none') relays[nodes.indexOf(from)].at(MERGED_BATCH, () => fault);
      const consumed = consumeAll();
      await expect.poll(() => evalsha.mock.calls.length).toBeGreaterThan(nodes.length);
      await cancel();
      await consumed;

      // Each merged batch arrives once more, as from a connection that was given up.
      for (const args of evalsha.mock.calls.slice(0, nodes.length)) await client.evalsha(...args);
      expect(await usedByAll()).toEqual(CALLERS.map(() => 2));
      expect(changes).toEqual([]);
    },
  );

  it('carries on from the later of a lone and a merged answer that arrive together', async () => {
    const { nodes } = backend.server;
    const policies = { api: { ...POLICY, limit: 2 } };
    const { limiter, client } = await startOn(backend.target(), { policies, storeTimeout: '1s' });
    const peekAll = () => Promise.all(CALLERS.map((caller) => limiter.peek('api', caller)));
    const freeze = () => Promise.all(nodes.map((node) => node.freeze()));
    const thaw = () => Promise.all(nodes.map((node) => node.thaw()));
    onTestFinished(() => thaw().then(() => {}));
    await peekAll();

    const evalsha = vi.spyOn(client, 'evalsha');
    const sent = () => expect.poll(() => evalsha.mock.calls.length, { interval: 1 });
    await freeze();
    const lone = limiter.consume('api', 'ann');
    await sent().toBe(1);
    const merged = [limiter.consume('api', 'ann'), peekAll()];
    await sent().toBeGreaterThan(nodes.length);
    await Promise.all([thaw(), lone, ...merged]);

    await freeze();
    const decision = await limiter.tryConsume('api', 'ann');
    expect(decision).toMatchObject({ degraded: true, allowed: false });
  });

  it('leaves alone the claims of a batch that is abandoned on the way', async () => {
    const { client } = await storeOptions(backend.target());
    const driver = new RedisDriver(connectionOf(client), 'abandoned:', 20_000);
    const budget = { id: '', algorithm: 'fixed-window', windowMs: 1e9, holdsSlots: false } as const;
    const send = (name: string) => {
      const claim = new Claim({ dryRun: false, onStoreError: 'deny' }, budget, name, 10);
      const delivery = new Delivery(1);
      const sent = driver.send([new Call('charge', [claim], [driver.fullName(name)])], delivery);
      return { claim, delivery, sent };
    };
    await send('aa').sent;
    const [dropped, kept] = [send('aa-dropped'), send('aa-kept')];
    await new Promise((resolve) => process.nextTick(resolve));
    dropped.delivery.abandon();
    await kept.sent;
    expect([dropped.claim.used, kept.claim.used]).toEqual([0, 1]);
    expect(dropped.delivery.mayHaveApplied).toBe(true);
  });
});

describe.each(['redis-server', 'valkey-server'] as const)('on a Cluster of %s', (program) => {
  it.runIf(isInstalled(program))(
    'counts exactly through resharding, lost messages and a failover, under the ACL',
    async () => {
      const cluster = await startCluster({ program });
      onTestFinished(() => cluster.stop().then(() => {}));
      const { nodes } = cluster;
      const replica = await cluster.addReplica(nodes[0]);
      const manual = readFileSync(new URL('../../docs/redis.md', import.meta.url), 'utf8');
      const rule = [/^ACL SETUSER .*/m, /\+cluster[^`]*/].flatMap((p) =>
        p.exec(manual)![0].split(' '),
      );
      for (const node of [...nodes, replica]) await node.command(...rule);
      const { relays, routing } = await startRelays([...nodes, replica]);
      const login = { username: 'limiter', password: 'change-me' };
      const clientOptions = {
        ...routing,
        redisOptions: login,
        defaults: login,
        keyPrefix: 'rate-',
      };
      const where = { topology: 'cluster', port: cluster.port, space: 'limit:', clientOptions };
      const apps = [];
      for (const library of ['ioredis', 'node-redis'])
        apps.push(await startApp({ ...where, library }));

      const tallies = CALLERS.map(() => ({ answered: 0, unanswered: 0 }));
      let rounds = 0;
      let isOver = false;
      const traffic = apps.map(async ({ limiter }) => {
        for (; !isOver; rounds++) {
          const calls = CALLERS.map((caller, at) =>
            limiter.consume('api', caller).then(
              () => tallies[at].answered++,
              () => tallies[at].unanswered++,
            ),
          );
          await Promise.all([...calls, new Promise(setImmediate)]);
          // A call to a node that is known to be down is not sent, and would loosen the bound.
          while (!isOver && !(await limiter.health()).up) await new Promise(setImmediate);
        }
      });
      const someRounds = () =>
        expect.poll(() => rounds, { interval: 5 }).toBeGreaterThan(rounds + 5);

      for (let step = 0; step < 6; step++) {
        await someRounds();
        const relay = relays[step % nodes.length];
        relay.at(MERGED_BATCH, () => (step % 2 ? 'lose-request' : 'lose-reply'));
        await expect.poll(() => relay.isArmed).toBe(false);
        await someRounds();
        await (await startMoving(nodes, 'rate-limit:', step * 11)).finish();
      }
      if (program === 'valkey-server') {
        // Valkey 9 moves whole ranges at once, by replaying their writes on the new node.
        const id = await nodes[0].command('CLUSTER', 'MYID');
        const [[first]] = (await nodes[1].command('CLUSTER', 'SLOTS')).filter(
          ([from, to, [, port]]: any) => port === nodes[1].port && to - from > 300,
        );
        await nodes[1].command(
          'CLUSTER',
          'MIGRATESLOTS',
          'SLOTSRANGE',
          first,
          first + 300,
          'NODE',
          id,
        );
        await expect
          .poll(async () => (await nodes[1].command('CLUSTER', 'GETSLOTMIGRATIONS')).flat())
          .toContain('success');
      }
      await someRounds();
      await replica.command('CLUSTER', 'FAILOVER');
      await expect.poll(async () => (await replica.command('ROLE'))[0]).toBe('master');
      await someRounds();
      isOver = true;
      await Promise.all(traffic);

      const used = await vi.waitFor(apps[0].usedByAll, 20_000);
      for (const [at, { answered, unanswered }] of tallies.entries()) {
        expect(used[at]).toBeGreaterThanOrEqual(answered);
        expect(used[at]).toBeLessThanOrEqual(answered + unanswered);
        // Only node-redis gives up on a lost message, and each node lost two.
        expect(unanswered).toBeLessThanOrEqual(4);
      }
    },
  );
});
