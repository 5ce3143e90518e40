// Prints how many functions of the build one warm call passes, by V8's coverage.
import { Session } from 'node:inspector/promises';
import { setTimeout as sleep } from 'node:timers/promises';

const session = new Session();
session.connect();
await session.post('Profiler.enable');
// Coverage counts only what is loaded after it starts.
await session.post('Profiler.startPreciseCoverage', { callCount: true });
await import('reflect-metadata');
const { Controller, Get, Module, UseGuards } = await import('@nestjs/common');
const { NestFactory } = await import('@nestjs/core');
const { FastifyAdapter } = await import('@nestjs/platform-fastify');
const build = new URL('../../../dist/esm/', import.meta.url).href;
const { LimiterService, RateLimit, RateLimitModule, TokenCost } = await import(`${build}index.js`);

const ample = { limit: 1e9, window: '1h' };
const byUser = { ...ample, key: 'user' };
const user = { id: 'ann' };

class Chat {
  async ask() {
    return { tokens: 42 };
  }
}
const signIn = (context) => !!Object.assign(context.switchToHttp().getRequest(), { user });
const decorators = [
  Get(),
  UseGuards({ canActivate: signIn }),
  RateLimit({ ...byUser, unit: 'requests' }, byUser),
  TokenCost({ estimate: () => 1000, actual: (reply) => reply.tokens }),
];
const method = Object.getOwnPropertyDescriptor(Chat.prototype, 'ask');
Reflect.decorate(decorators, Chat.prototype, 'ask', method);
Controller()(Chat);

const root = {
  module: Reflect.decorate([Module({})], class Root {}),
  controllers: [Chat],
  imports: [RateLimitModule.forRoot({ always: ample, policies: { api: byUser } })],
};
const app = await NestFactory.create(root, new FastifyAdapter(), { logger: false });
await app.init();

async function countOf(call) {
  let coverage;
  for (let round = 0; round < 6; round++) {
    await call();
    // The response's end is part of the call, and each call gets a millisecond of its own.
    await sleep(3);
    coverage = await session.post('Profiler.takePreciseCoverage');
  }
  const scripts = coverage.result.filter(({ url }) => url.startsWith(build));
  return scripts.flatMap(({ functions }) => functions).filter(({ ranges }) => ranges[0].count)
    .length;
}

const socket = { remoteAddress: '203.0.113.7' };
const request = { user, socket, ip: socket.remoteAddress, headers: {}, method: 'GET', url: '/' };
const tryConsume = await countOf(() => app.get(LimiterService).tryConsume('api', request));
const chat = await countOf(() => app.inject({ url: '/' }));
await app.close();
console.log(JSON.stringify({ tryConsume, chat }));
