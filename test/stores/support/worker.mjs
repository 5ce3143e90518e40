import 'reflect-metadata';
import { NestFactory } from '@nestjs/core';
import { Controller, Get, Module, Param } from '@nestjs/common';

// The skew must be in place before the package reads the clock.
const { target, policy, skewMs = 0 } = JSON.parse(process.argv[2]);
const trueNow = Date.now;
Date.now = () => trueNow() + skewMs;
Object.defineProperty(performance, 'timeOrigin', { value: performance.timeOrigin + skewMs });

const { LimiterService, RateLimit, RateLimitModule } = await import('nestjs-token-limiter');
const { openStore } = await import('./clients.mjs');

let endWork;
class Jobs {
  /** Holds its slot until it is told how to end. */
  async run(name) {
    if (name === 'quick') return;
    process.send({ event: 'working' });
    if ((await new Promise((resolve) => (endWork = resolve))) === 'throw')
      throw new Error('failed');
  }
}
const run = Object.getOwnPropertyDescriptor(Jobs.prototype, 'run');
Param('name')(Jobs.prototype, 'run', 0);
Reflect.decorate([Get(':name'), RateLimit('api')], Jobs.prototype, 'run', run);
Controller()(Jobs);

const { store, ready, close } = openStore(target);
await ready;
class App {}
const imports = [RateLimitModule.forRoot({ store, policies: { api: policy } })];
Module({ imports, controllers: [Jobs] })(App);
const app = await NestFactory.create(App, { logger: false, forceCloseConnections: true });
await app.listen(0, '127.0.0.1');
const limiter = app.get(LimiterService);

const commands = {
  /** Makes all the calls in one turn of the event loop. */
  async race(count) {
    const calls = Array.from({ length: count }, () => limiter.tryConsume('api', 'ann'));
    const decisions = await Promise.all(calls);
    return {
      admitted: decisions.filter(({ allowed }) => allowed).length,
      degraded: decisions.filter(({ degraded }) => degraded).length,
    };
  },
  consume: () => limiter.tryConsume('api', 'ann'),
  endWork: (how) => endWork(how),
};

process.on('message', async ([command, argument]) => {
  process.send({ event: 'answer', value: await commands[command](argument) });
});
// Nothing calls process.exit, so the process ends only if the store leaves nothing running.
process.on('disconnect', () => void app.close().then(close));
process.send({ event: 'started', value: await app.getUrl() });
