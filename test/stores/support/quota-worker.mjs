import 'reflect-metadata';
import { setTimeout as sleep } from 'node:timers/promises';
import { Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';

// The skew must be in place before the package reads the clock.
const { target, skewMs } = JSON.parse(process.argv[2]);
const trueNow = Date.now;
Date.now = () => trueNow() + skewMs;
Object.defineProperty(performance, 'timeOrigin', { value: performance.timeOrigin + skewMs });

const { LimiterFactory, LimiterService, RateLimitModule } = await import('nestjs-token-limiter');
const { openStore } = await import('./clients.mjs');

const { store, ready } = openStore(target);
await ready;
class App {}
Module({ imports: [RateLimitModule.forRoot({ store, storeTimeout: '5s' })] })(App);
const app = await NestFactory.createApplicationContext(App, { logger: false });
const factory = app.get(LimiterFactory);

const alerts = [];
app.get(LimiterService).events$.subscribe((event) => {
  if (event.type === 'alert') alerts.push(`${event.policy} ${event.key} ${event.share}`);
});

const HOUR_MS = 3_600_000;

const commands = {
  /**
   * Charges a caller in bursts. It stops at a refusal or, if `untilNext`, at one in the next period,
   * which it tells by the long wait. It gives what was admitted before and after the boundary.
   */
  async race({ name, limit, caller, untilNext }) {
    const limiter = factory.create(name, limit);
    const admitted = [0, 0];
    for (let isDone = false; !isDone; await sleep(2)) {
      const burst = Array.from({ length: 4 }, () => limiter.tryConsume(caller));
      for (const { allowed, resetMs } of await Promise.all(burst)) {
        const period = resetMs > HOUR_MS ? 1 : 0;
        if (allowed) admitted[period]++;
        else isDone ||= !untilNext || period === 1;
      }
    }
    return admitted;
  },

  alerts: () => alerts,

  /** Reserves on a global quota, and leaves it all open. Ids are held for a minute to a week. */
  async hold({ name, limit, plain, withIds }) {
    const limiter = factory.create(name, limit);
    const options = Array.from({ length: plain + withIds }, (_, at) => {
      const holdFor = `${Math.floor(60_000 * 10_080 ** (at / withIds))}ms`;
      return { cost: 1_000_000, ...(at < withIds && { id: `${process.pid}-${at}`, holdFor }) };
    });
    while (options.length > 0)
      await Promise.all(options.splice(-100).map((each) => limiter.reserve(each)));
    return true;
  },

  /** Takes what it can of a quota, by holds or by plain charges. */
  async grab({ name, limit, callers }) {
    const limiter = factory.create(name, limit);
    const method = skewMs < 0 ? 'reserve' : 'consume';
    let admitted = 0;
    for (const caller of callers) {
      await limiter[method](caller).then(
        () => admitted++,
        (error) => error.status === 429 || Promise.reject(error),
      );
    }
    return admitted;
  },

  /** Makes each correction, again and again while it gets a 503. It counts those that gave true. */
  async correct({ name, limit, corrections }) {
    const limiter = factory.create(name, limit);
    let firsts = 0;
    for (const [method, options] of corrections) {
      for (;;) {
        try {
          if (await limiter[method]('ann', options)) firsts++;
          break;
        } catch (error) {
          if (error.status !== 503) throw error;
          await sleep(20);
        }
      }
    }
    return firsts;
  },
};

process.on('message', async ([command, argument]) =>
  process.send(await commands[command](argument)),
);
process.on('disconnect', () => process.exit());
process.send('started');
