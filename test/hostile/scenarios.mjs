// Runs one scenario in a process of its own, and prints what it measured.
import 'reflect-metadata';
import { AsyncLocalStorage } from 'node:async_hooks';
import { setImmediate as nextTurn, setTimeout as sleep } from 'node:timers/promises';
import { NestFactory } from '@nestjs/core';
import {
  createLimiter,
  LimiterFactory,
  LimiterService,
  MemoryStore,
  RateLimitModule,
} from 'nestjs-token-limiter';

async function usedMb() {
  await nextTurn();
  globalThis.gc();
  await nextTurn();
  globalThis.gc();
  const { heapUsed, arrayBuffers } = process.memoryUsage();
  return (heapUsed + arrayBuffers) / 2 ** 20;
}

/** What `work` leaves in memory. Its result is kept alive until that has been measured. */
async function growthMb(work) {
  const before = await usedMb();
  globalThis.kept = await work();
  return (await usedMb()) - before;
}

const startModule = (options) =>
  NestFactory.createApplicationContext(RateLimitModule.forRoot(options), { logger: false });

async function service(policy, clock) {
  return (await startModule({ policies: { policy }, clock })).get(LimiterService);
}

const scenarios = {
  async manyKeys(algorithm) {
    const limiter = createLimiter(algorithm, 5, 3_600_000);
    limiter.allow('limited', 0, 5);
    let refused = 0;
    const mb = await growthMb(() => {
      for (let key = 0; key < 3e6; key++) refused += limiter.allow(`caller-${key}`, 1) ? 0 : 1;
    });
    return { mb, refused, isStillLimited: !limiter.allow('limited', 2) };
  },

  async hugeKeys() {
    const limiter = createLimiter('sliding-window', 5, 60_000);
    const huge = (key) => Buffer.alloc(100_000, `${key},`).toString();
    const whole = await growthMb(() => {
      for (let key = 0; key < 2000; key++) limiter.allow(huge(key));
    });
    const cut = await growthMb(() => {
      for (let key = 0; key < 2000; key++) limiter.allow(huge(key).slice(0, 40));
    });
    return { whole, cut, remaining: limiter.tryConsume(huge(7)).remaining };
  },

  async floods(algorithm) {
    let now = 0;
    const limiter = await service({ algorithm, limit: 10 ** 14, window: '10s' }, () => now);
    const flood = (call) =>
      growthMb(async () => {
        for (let count = 0; count < 400_000; count++, now += 0.25) await call(count);
      });
    return {
      oneKey: await flood(() => limiter.tryConsume('policy', 'key')),
      zeroCosts: await flood((count) => limiter.tryConsume('policy', count, { cost: 0 })),
      refusals: await flood((count) => limiter.tryConsume('policy', count, { cost: 10 ** 15 })),
      unsettled: await flood(() => limiter.reserve('policy', 'key', { cost: 5 })),
    };
  },

  async heldSlot() {
    let now = 0;
    const limiter = await service({ concurrency: 3 }, () => now);
    let last = await limiter.reserve('policy', 'key').then(() => limiter.reserve('policy', 'key'));
    return growthMb(async () => {
      for (; now < 500_000; now++) {
        const next = await limiter.reserve('policy', 'key');
        await last.cancel();
        last = next;
      }
    });
  },

  /** @param extra How many more keys keep a hold open than the store has room for. */
  async settledHolds(extra) {
    const store = new MemoryStore({ maxKeys: 100 });
    const policies = { plan: { key: 'user', limit: 1e12, period: 'month' } };
    const limiter = (await startModule({ store, policies })).get(LimiterService);
    const open = [];
    for (let key = 0; key < 100 + Number(extra); key++)
      open.push(await limiter.reserve('plan', key));
    for (const reservation of open) await reservation.cancel();
    return growthMb(async () => {
      for (let call = 0; call < 300_000; call++)
        await (await limiter.reserve('plan', 'ann')).settle(1);
    });
  },

  async clearedStore() {
    const store = new MemoryStore();
    const app = await startModule({ store });
    return growthMb(async () => {
      const limiter = app.get(LimiterFactory).create('api', { limit: 5, window: '1h' });
      for (let key = 0; key < 200_000; key++) await limiter.consume(`caller-${key}`);
      store.clear();
      return limiter;
    });
  },

  async closures() {
    const app = await startModule();
    return growthMb(async () => {
      for (let tenant = 0; tenant < 50; tenant++) {
        const request = Buffer.alloc(2 ** 20);
        const limit = {
          limit: () => request.length,
          window: '1h',
          key: () => request[0],
          skip: () => !request,
        };
        await app.get(LimiterFactory).create(`tenant-${tenant}`, limit).consume({});
      }
      return app;
    });
  },

  async waiters() {
    const limiter = await service({ concurrency: 1 });
    await limiter.reserve('policy', 'key');
    let refused = 0;
    const mb = await growthMb(async () => {
      for (let count = 0; count < 100_000; count++) {
        void limiter.tryConsume('policy', 'key', { maxWait: '1h' }).then(() => refused++);
        if (count % 1000 === 0) await nextTurn();
      }
    });
    console.log(JSON.stringify({ mb, refused }));
    process.exit();
  },

  async idleKeys() {
    const limiter = await service({ limit: 5, window: '1ms' });
    const storage = new AsyncLocalStorage();
    const contexts = [];
    const before = await usedMb();
    for (let key = 0; key < 100_000; key++) {
      const context = { key };
      if (key % 1000 === 0) contexts.push(new WeakRef(context));
      await storage.run(context, () => limiter.tryConsume('policy', `caller-${key}`));
    }
    const busyMb = (await usedMb()) - before;
    const retained = contexts.filter((context) => context.deref()).length;
    // The sweep runs on a real timer here, since fake ones would hide a retained context.
    let idleMb = busyMb;
    for (let tries = 0; tries < 40 && idleMb > 1.5; tries++)
      idleMb = (await sleep(500).then(usedMb)) - before;
    // This key is left behind, and must not keep the process from exiting.
    await limiter.block('policy', 'last', '30d');
    return { busyMb, idleMb, retained };
  },
};

const [name, argument] = process.argv.slice(2);
console.log(JSON.stringify(await scenarios[name](argument)));
