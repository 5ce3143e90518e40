import { EventEmitter, once } from 'node:events';
import { PassThrough } from 'node:stream';
import {
  Controller,
  Get,
  Injectable,
  Module,
  RequestTimeoutException,
  StreamableFile,
  UseGuards,
  UseInterceptors,
  Version,
} from '@nestjs/common';
import { LazyModuleLoader, NestFactory } from '@nestjs/core';
import { Test } from '@nestjs/testing';
import { LimiterService, RateLimit, RateLimitModule, TokenCost } from 'nestjs-token-limiter';
import { fromEvent, mergeMap, race, throwError } from 'rxjs';
import { describe, expect, it, onTestFinished } from 'vitest';
import { PLATFORMS, startApp, statuses } from '../support/app.js';
import { perMinute, routeWith, TokenGuard } from '../support/controllers.js';

describe.each(PLATFORMS)('on %s', (platform) => {
  async function start(controller, p) {
    const app = await startApp({
      platform,
      controllers: [controller],
      options: { policies: { p } },
    });
    const left = async () =>
      (await app.limiter.peek('p', '127.0.0.1')).limits.map(({ remaining }) => remaining);
    return { ...app, left };
  }

  it('charges HEAD to the budget of its GET', async () => {
    @Controller()
    class Report {
      @Get()
      @RateLimit(perMinute(2))
      get() {}
    }
    const { open } = await startApp({ platform, controllers: [Report] });
    expect(await statuses(3, (n) => open(n === 1 ? 'GET' : 'HEAD', '/'))).toEqual([200, 200, 429]);
  });

  it('counts one handler once under all its versions, and another version’s apart', async () => {
    @Controller('items')
    @RateLimit(perMinute(1))
    class Items {
      @Get()
      @Version(['1', '2'])
      old() {}
      @Get()
      @Version('3')
      current() {}
    }
    const { get } = await startApp({
      platform,
      controllers: [Items],
      configure: (app) => app.enableVersioning(),
    });
    expect(await statuses(3, (n) => get(`/v${n + 1}/items`))).toEqual([200, 429, 200]);
  });

  it('holds the slot of a StreamableFile until its last byte', async () => {
    const file = new PassThrough();
    @Controller()
    class Downloads {
      @Get()
      @RateLimit('p')
      get() {
        file.write('first ');
        return new StreamableFile(file);
      }
    }
    const { open, left } = await start(Downloads, { concurrency: 1 });
    const response = await open('GET', '/');
    expect(await left()).toEqual([0]);
    file.end('last');
    expect(await response.text()).toBe('first last');
    await expect.poll(left).toEqual([1]);
  });

  it('holds the slot of an async handler that outlives a timeout, and settles its result', async () => {
    const events = new EventEmitter();
    const timeUp = fromEvent(events, 'time up').pipe(
      mergeMap(() => throwError(() => new RequestTimeoutException())),
    );
    @Controller()
    class Chat {
      @Get()
      @UseInterceptors({ intercept: (_context, next) => race(next.handle(), timeUp) })
      @RateLimit('p')
      @TokenCost({ estimate: 10, actual: (used) => used })
      async get() {
        setImmediate(() => events.emit('time up'));
        return (await once(events, 'reply'))[0];
      }
    }
    const { get, left } = await start(Chat, [{ concurrency: 1 }, perMinute(100)]);
    expect((await get('/')).status).toBe(408);
    expect(await left()).toEqual([0, 90]);
    events.emit('reply', 70);
    await expect.poll(left).toEqual([1, 30]);
  });
});

it('reads no property of a proxy that is a provider’s value', async () => {
  const read: unknown[] = [];
  const spyOn = (seen: unknown[]) => ({
    provide: 'double',
    useValue: new Proxy({}, { get: (_target, name) => void seen.push(name) }),
  });
  const readByNest: unknown[] = [];
  const bare = await Test.createTestingModule({ providers: [spyOn(readByNest)] }).compile();
  await bare.createNestApplication().init();
  await startApp({ providers: [spyOn(read)] });
  expect(read.filter((name) => !readByNest.includes(name))).toEqual([]);
});

it('keys by the user of an auth guard that a test overrides', async () => {
  const module = await Test.createTestingModule({
    imports: [RateLimitModule.forRoot({ policies: { p: perMinute(5, { key: 'user' }) } })],
    controllers: [routeWith(UseGuards(TokenGuard), RateLimit('p'))],
  })
    .overrideGuard(TokenGuard)
    .useValue({
      canActivate: (context) => !!(context.switchToHttp().getRequest().user = { id: 'tester' }),
    })
    .compile();
  const app = module.createNestApplication({ forceCloseConnections: true });
  onTestFinished(() => app.close());
  await app.listen(0, '127.0.0.1');
  await fetch(await app.getUrl());
  expect((await app.get(LimiterService).peek('p', 'tester')).remaining).toBe(4);
});

it('serves a worker that has no server, and a module that it loads lazily', async () => {
  @Injectable()
  class Job {
    constructor(readonly limiter: LimiterService) {}
  }
  @Module({ providers: [Job] })
  class JobModule {}
  @Module({ imports: [RateLimitModule.forRoot({ policies: { p: perMinute(5) } })] })
  class Worker {}
  const app = await NestFactory.createApplicationContext(Worker, {
    logger: false,
    abortOnError: false,
  });
  onTestFinished(() => app.close());
  await app.get(LimiterService).consume('p', 'alice');
  const job = (await app.get(LazyModuleLoader).load(() => JobModule)).get(Job);
  expect((await job.limiter.consume('p', 'alice')).remaining).toBe(3);
});
