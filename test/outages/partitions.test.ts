import { setImmediate } from 'node:timers/promises';
import { MemoryStore, type RateLimitOptions } from 'nestjs-token-limiter';
import { expect, it } from 'vitest';
import { digest } from '../../lib/core/digest.js';
import { GLOBAL_KEY } from '../../lib/stores/claim.js';
import type { Call, Driver } from '../../lib/stores/shared/driver.js';
import { SharedStore } from '../../lib/stores/shared/shared-store.js';
import { RateLimitStore, type StoreSettings } from '../../lib/stores/store.js';
import { POLICY, runTimers, startProcess, stopTime, TIMEOUT_MS, UNAVAILABLE } from './support.js';

/** Two servers in memory. One has the `'global'` keys, and the other those of all users. */
class TwoNodes extends RateLimitStore {
  readonly kind = 'custom';
  readonly down = new Set<string>();
  readonly calls: Call[] = [];

  open(settings: StoreSettings) {
    const memory = new MemoryStore().open(settings);
    const partitionOf = (name: string) =>
      digest(GLOBAL_KEY).startsWith(name.split(':')[0]) ? 'global' : 'users';
    const driver: Driver = {
      usualBatchKeys: 256,
      maxBatchKeys: 256,
      maxBatchClaims: 256,
      maxBatchesInFlight: 2,
      fullName: (name) => name,
      partitionOf,
      nodeOf: (partition) => partition,
      send: async (calls) => {
        if (calls.some(({ names }) => names.some((name) => this.down.has(partitionOf(name)))))
          throw new Error('connect ECONNREFUSED');
        this.calls.push(...calls);
        for (const { operation, claims } of calls) await memory.run(operation, claims);
      },
      check: async () => {},
      obstacles: () => [],
      close() {},
    };
    return new SharedStore(driver, settings);
  }
}

const ALL = { ...POLICY, key: 'global', limit: 15 } as const;
const BOTH = ['api', 'all'];
const ANN = { user: { id: 'ann' } };

async function start(policies: RateLimitOptions['policies'] = {}, more: RateLimitOptions = {}) {
  const store = new TwoNodes();
  const app = await startProcess({
    store,
    clock: stopTime().read,
    policies: { api: POLICY, all: ALL, ...policies },
    ...more,
  });
  return {
    ...app,
    store,
    charge: (cost: number, names = BOTH) => app.limiter.tryConsume(names, ANN, { cost }),
    used: async (names = BOTH) => (await app.limiter.usage(names, ANN)).map(({ used }) => used),
    comeBack: async () => {
      store.down.clear();
      await runTimers(TIMEOUT_MS, TIMEOUT_MS);
    },
  };
}

it('charges keys on two nodes all or none', async () => {
  const { store, charge, used } = await start();
  expect(await charge(8)).toMatchObject({ allowed: true });
  expect(store.calls).toHaveLength(2);
  expect(await charge(5)).toMatchObject({
    allowed: false,
    limits: [{ remaining: 2 }, { remaining: 7 }],
  });
  expect(await used()).toEqual([8, 8]);
});

it('settles on both', async () => {
  const { limiter, used } = await start();
  await (await limiter.reserve(BOTH, ANN, { cost: 8 })).settle(3);
  expect(await used()).toEqual([3, 3]);
  await (await limiter.reserve(BOTH, ANN, { cost: 1 })).settle(9);
  expect(await used()).toEqual([12, 12]);
});

it('lets a dry run hold back only the other dry runs', async () => {
  const names = ['api', 'all', 'trial'];
  const { charge, used } = await start({
    api: { ...POLICY, dryRun: true },
    trial: { ...ALL, dryRun: true },
  });
  await charge(8, names);
  expect(await charge(5, names)).toMatchObject({ allowed: true });
  expect(await used(names)).toEqual([8, 13, 8]);
});

it.each(['users', 'global'])(
  'delivers the part for the node of %s, and none of a refused charge',
  async (node) => {
    const { store, limiter, charge, used, comeBack, lost } = await start();
    store.down.add(node);
    expect(await charge(4)).toMatchObject({ allowed: true, degraded: true });
    const open = await limiter.reserve(BOTH, ANN, { cost: 4 });
    expect(await charge(5)).toMatchObject({
      allowed: false,
      limits: [{ remaining: 2 }, { remaining: 7 }],
    });
    await open.settle(1);
    await comeBack();
    expect(await used()).toEqual([5, 5]);
    expect(lost).toEqual([]);
  },
);

it('delivers to the node that is back while another is still down', async () => {
  const { store, charge, used, comeBack } = await start();
  store.down.add('users').add('global');
  await charge(4);
  store.down.delete('global');
  await runTimers(TIMEOUT_MS, TIMEOUT_MS);
  expect(store.calls.filter(({ claims }) => claims[0].cost === 4)).toHaveLength(1);
  await comeBack();
  expect(await used()).toEqual([4, 4]);
});

it('takes back the other part of a call that gets a 503, and sends none once it knows', async () => {
  const { store, charge, used } = await start({ all: { ...ALL, onStoreError: 'deny' } });
  store.down.add('global');
  await expect(charge(4)).rejects.toMatchObject(UNAVAILABLE);
  expect(await used(['api'])).toEqual([0]);
  store.calls.length = 0;
  await expect(charge(4)).rejects.toMatchObject(UNAVAILABLE);
  expect(store.calls).toEqual([]);
});

it('refuses a flood on both without them', async () => {
  const { store, charge } = await start({}, { clock: undefined });
  for (let call = 0; call < 3; call++) await charge(8);
  store.calls.length = 0;
  expect(await charge(8)).toMatchObject({ allowed: false });
  expect(store.calls).toEqual([]);
});

it('decides the limits of one node in one call, also when it refuses', async () => {
  const { store, charge } = await start({ small: { ...POLICY, limit: 1 } });
  await charge(1, ['api', 'small']);
  expect(await charge(1, ['api', 'small'])).toMatchObject({ allowed: false });
  expect(store.calls.map(({ operation }) => operation)).toEqual(['charge', 'charge']);
});

it('holds no slot for a consume, nor renews one for a refused reserve', async () => {
  const { store, limiter, charge, used } = await start({ slots: { key: 'user', concurrency: 1 } });
  const names = ['slots', 'all'];
  await charge(15, names);
  expect(await used(names)).toEqual([0, 15]);
  await expect(limiter.reserve(names, ANN)).rejects.toMatchObject({ status: 429 });
  store.calls.length = 0;
  await runTimers(10_000, 1000);
  expect(store.calls).toEqual([]);
});

it('sends at most 64 limits in a call, but keeps a correction with its id', async () => {
  const names = Array.from({ length: 65 }, (_, at) => `policy-${at}`);
  const policies = names.map((name, at) => [name, { ...POLICY, limit: at === 64 ? 1 : 10 }]);
  const { store, limiter, charge, used } = await start(Object.fromEntries(policies));
  await charge(1, names);
  expect(store.calls.map(({ claims }) => claims.length)).toEqual([64, 1]);
  expect(await charge(1, names)).toMatchObject({ allowed: false });
  for (let call = 0; call < 2; call++) await limiter.recordUsage(names, ANN, { cost: 2, id: 'a' });
  expect(new Set(await used(names))).toEqual(new Set([3]));
});

it.each([
  ['local', 7],
  ['allow', 2],
] as const)(
  "shows what it knows of a part that it can take back only later, under '%s'",
  async (onStoreError, remaining) => {
    const { store, charge, used, comeBack } = await start({ all: { ...ALL, onStoreError } });
    await charge(8);
    const refusal = charge(5);
    await setImmediate();
    store.down.add('global');
    expect(await refusal).toMatchObject({
      allowed: false,
      limits: [{ remaining: 2 }, { remaining }],
    });
    await comeBack();
    expect(await used()).toEqual([8, 8]);
  },
);
