import { setTimeout as sleep } from 'node:timers/promises';
import { expect, it } from 'vitest';
import { describeClients, describeServers, startOn } from '../stores/support/backends.js';
import { startProxy } from '../stores/support/proxy.js';
import { fakeClock } from '../support/app.js';
import { audit, heldIn } from './simulation/audit.js';
import { startWorld, type World } from './simulation/world.js';

const stream = (ms: number, customer = 'ann') => ({ customer, input: 400, output: 579, ms });
const many = <T>(count: number, make: (index: number) => T) =>
  Array.from({ length: count }, (_, index) => make(index));

async function useOf({ auditor }: World) {
  const [{ used, held }] = await auditor.usage('balance', 'ann');
  return used - held;
}

describeServers(['Redis', 'PostgreSQL'], (backend) => {
  const stall = async (ms: number) => {
    await backend.server.freeze();
    return { over: sleep(ms).then(() => backend.server.thaw()) };
  };

  it.each(['stream', 'flat'] as const)(
    'requests that get a 503 while the store stalls cost nothing: %s',
    async (route) => {
      const world = await startWorld(backend);
      const app = await world.startApp();
      await app.call(route, stream(0, 'bob'));
      const { over } = await stall(1200);
      const statuses = await Promise.all(many(20, () => app.call(route, stream(0))));
      await over;
      await app.close();
      expect(statuses).toEqual(many(20, () => 503));
      expect([await useOf(world), await heldIn(world)]).toEqual([0, [0, 0]]);
      expect(await audit(world)).toMatchObject({ faults: [], charges: 1 });
    },
  );

  it.each(['SIGKILL', 'SIGTERM'] as const)(
    '%s under 80 streaming clients leaves no estimate charged',
    async (signal) => {
      const world = await startWorld(backend);
      const app = await world.startApp();
      await Promise.all(many(10, () => app.call('stream', stream(0))));
      const streaming = many(80, () => app.call('stream', stream(60_000)));
      await expect.poll(() => world.provider.bill.length).toBe(90);
      await expect.poll(() => useOf(world)).toBe(10 * 979);
      await Promise.all([app.kill(signal), ...streaming]);
      expect(await useOf(world)).toBe(10 * 979);
      expect(await audit(world)).toMatchObject({ faults: [], cutOff: 80 });
    },
  );

  it('a store that pauses while 80 streams end takes the whole bill, and nothing is lost', async () => {
    const world = await startWorld(backend);
    const app = await world.startApp();
    const streaming = many(80, (index) => app.call('stream', stream(2000 + index * 10)));
    await expect.poll(() => world.provider.bill.length).toBe(80);
    await Promise.all([(await stall(3500)).over, ...streaming]);
    await app.close();
    expect([await useOf(world), await heldIn(world)]).toEqual([80 * 979, [0, 0]]);
    const types = world.entries().map(({ type }) => type);
    expect(new Set(types)).toEqual(new Set(['charge', 'store-down', 'store-up']));
    expect(await audit(world)).toMatchObject({ faults: [], charges: 80 });
  });
});

describeServers(['Redis'], ({ target }) => {
  it.each([
    [0, 40],
    [1, 0],
  ])(
    'a refund that got a 503 is taken back only in its own period: %i ms later',
    async (ms, used) => {
      const proxy = await startProxy(target().port);
      const clock = fakeClock(Date.UTC(2027, 3) - 1);
      const policies = { api: { key: 'user', limit: 100, period: 'month' } } as const;
      const options = { policies, clock: clock.read, storeTimeout: '200ms' } as const;
      const where = target({ port: proxy.port, clientOptions: { retryStrategy: () => 1e6 } });
      const { limiter, client, states } = await startOn(where, options);
      await limiter.consume('api', 'ann', { cost: 40 });
      proxy.at(/evalsha/i, () => 'lose-reply');
      await expect(limiter.refund('api', 'ann', { cost: 30 })).rejects.toMatchObject({
        status: 503,
      });
      clock.now += ms;
      await client.connect();
      await expect.poll(states).toContain('store-up');
      await limiter.flush();
      expect(await limiter.usage('api', 'ann')).toMatchObject([{ used }]);
    },
  );
});

describeClients(['Cluster'], (backend) => {
  // After ten times storeTimeout the script refuses a batch, so the second pause loses the requests.
  it.each([600, 3000])('calls on many slots are exact through a pause of %i ms', async (ms) => {
    const policies = { api: { key: 'user', limit: 100, period: 'lifetime' } } as const;
    const { limiter, states } = await startOn(backend.target(), {
      policies,
      storeTimeout: '250ms',
    });
    const callers = many(40, (index) => `caller-${index}`);
    const reserveAll = () =>
      Promise.all(callers.map((who) => limiter.reserve('api', who, { cost: 9 })));
    // The first round shows that the nodes take merged batches.
    await Promise.all((await reserveAll()).map((reservation) => reservation.cancel()));
    const open = await reserveAll();

    const { nodes } = backend.server;
    for (const node of nodes) await node.freeze();
    const refused = callers.map((who) => limiter.consume('api', who).catch(({ status }) => status));
    await Promise.all([...open.map((reservation) => reservation.settle(4)), sleep(ms)]);
    for (const node of nodes) node.thaw();
    expect(await Promise.all(refused)).toEqual(callers.map(() => 503));
    await expect.poll(() => states().filter((state) => state === 'store-up')).toHaveLength(3);
    const usages = await Promise.all(callers.map((who) => limiter.usage('api', who)));
    expect(usages.flat()).toMatchObject(callers.map(() => ({ used: 4, held: 0 })));
    expect(states()).not.toContain('correction-lost');
  });
});
