import { EventEmitter, once } from 'node:events';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import { CacheInterceptor, CacheModule } from '@nestjs/cache-manager';
import {
  Body,
  Controller,
  Get,
  Param,
  ParseIntPipe,
  Post,
  Query,
  Req,
  RequestTimeoutException,
  Sse,
  UseInterceptors,
  UsePipes,
} from '@nestjs/common';
import { RateLimit, Reserved, TokenCost } from 'nestjs-token-limiter';
import { fromEvent, mergeMap, NEVER, race, retry, throwError } from 'rxjs';
import { describe, expect, it } from 'vitest';
import { PLATFORMS, startApp, statuses } from '../support/app.js';
import { perMinute } from '../support/controllers.js';

const BUDGET = [perMinute(3000), perMinute(10, { unit: 'requests' })];
const metered = TokenCost({ estimate: 1000, actual: (reply) => reply.used });

/** An interceptor that answers 408 when `events` emits 'time up'. */
function timeoutOn(events: EventEmitter) {
  const timeUp = fromEvent(events, 'time up').pipe(
    mergeMap(() => throwError(() => new RequestTimeoutException())),
  );
  return UseInterceptors({ intercept: (_context, next) => race(next.handle(), timeUp) });
}

describe.each(PLATFORMS)('on %s', (platform) => {
  /** On Express, the model in test/money covers it. */
  const isUnmodelled = platform === 'fastify';

  async function start(controller, p: any = BUDGET, imports: any[] = []) {
    const app = await startApp({
      platform,
      imports,
      controllers: [controller],
      options: { policies: { p } },
    });
    const used = async () => (await app.limiter.usage('p', '127.0.0.1')).map((each) => each.used);
    return { ...app, used, expectUsed: (...amounts) => expect.poll(used).toEqual(amounts) };
  }

  it('gives back the estimate of a cache hit', async () => {
    @Controller()
    class Chat {
      @Get()
      @UseInterceptors(CacheInterceptor)
      @RateLimit('p')
      @metered
      get() {
        return { used: 40 };
      }
    }
    const { get, expectUsed } = await start(Chat, BUDGET, [CacheModule.register()]);
    expect(await statuses(5, () => get('/'))).toEqual([200, 200, 200, 200, 200]);
    await expectUsed(40, 5);
  });

  it.runIf(isUnmodelled)(
    'gives back the estimate when a pipe rejects, unless the cost is never corrected',
    async () => {
      @Controller()
      @RateLimit('p')
      class Chat {
        @Post('actual')
        @metered
        actual(@Body('n', ParseIntPipe) _n) {}

        @Post('reserved')
        @TokenCost(1000)
        reserved(@Body('n', ParseIntPipe) _n, @Reserved() _reservation) {}

        @Post('flat')
        @TokenCost(1000)
        flat(@Body('n', ParseIntPipe) _n) {}
      }
      const { post, expectUsed } = await start(Chat);
      const paths = ['/actual', '/reserved', '/actual', '/flat'];
      expect(await statuses(4, (n) => post(paths[n], { body: { n: 'x' } }))).toEqual([
        400, 400, 400, 400,
      ]);
      await expectUsed(1000, 4);
    },
  );

  it.runIf(isUnmodelled).each([
    ['is charged', 0, [300, 1], 1],
    ['is refused', 2500, [2500, 2], 0],
  ])('a handler that starts after a timeout %s', async (_, spent, used, runs) => {
    const events = new EventEmitter();
    let ran = 0;
    const slowPipe = {
      transform: () => (setImmediate(() => events.emit('time up')), once(events, 'go')),
    };
    @Controller()
    class Chat {
      @Get()
      @timeoutOn(events)
      @RateLimit('p')
      @metered
      get(@Query(slowPipe) _query) {
        ran++;
        return { used: 300 };
      }
    }
    const { get, limiter, expectUsed } = await start(Chat);
    expect((await get('/')).status).toBe(408);
    await expectUsed(0, 1);
    if (spent > 0) await limiter.consume('p', '127.0.0.1', { cost: spent });
    events.emit('go');
    await new Promise(setImmediate);
    await expectUsed(...used);
    expect(ran).toBe(runs);
  });

  it('charges a handler that starts after its client left, and aborts its signal', async () => {
    const events = new EventEmitter();
    const slowPipe = { transform: () => (events.emit('reached'), once(events, 'go')) };
    let signal;
    @Controller()
    class Chat {
      @Get()
      @RateLimit('p')
      @metered
      get(@Query(slowPipe) _query, @Reserved() reservation) {
        ({ signal } = reservation);
        return { used: 300 };
      }
    }
    const { get, expectUsed } = await start(Chat);
    const leaving = new AbortController();
    const reply = get('/', { signal: leaving.signal });
    await once(events, 'reached');
    leaving.abort();
    await expect(reply).rejects.toThrow(/abort/);
    await expectUsed(0, 1);
    events.emit('go');
    await expectUsed(300, 1);
    expect(signal.aborted).toBe(true);
  });

  it.runIf(isUnmodelled)('lets a settle by hand stand when the handler then throws', async () => {
    @Controller()
    class Chat {
      @Get()
      @RateLimit('p')
      @TokenCost(1000)
      async get(@Reserved() reservation) {
        await reservation.settle(300);
        throw new Error('after the work');
      }
    }
    const p = BUDGET.map((limit) => ({ ...limit, count: 'successes' }));
    const { get, expectUsed } = await start(Chat, p);
    expect((await get('/')).status).toBe(500);
    await expectUsed(300, 0);
  });

  it.runIf(isUnmodelled)(
    'charges the last try of a handler that an interceptor runs again',
    async () => {
      let tries = 0;
      @Controller()
      class Chat {
        @Get()
        @UseInterceptors({ intercept: (_context, next) => next.handle().pipe(retry(1)) })
        @RateLimit('p')
        @TokenCost({ estimate: 1000, actual: (reply) => reply.used, actualOnError: () => 0 })
        get() {
          if (++tries !== 2) throw new Error('upstream');
          return { used: 300 };
        }
      }
      const { get, expectUsed } = await start(Chat);
      expect(await statuses(2, () => get('/'))).toEqual([200, 500]);
      await expectUsed(300, 2);
    },
  );

  it('frees the slot of a client that left an async @Sse handler, whatever others still wait for', async () => {
    const events = new EventEmitter();
    @Controller()
    class Feed {
      @Sse(':name')
      @RateLimit('p')
      async feed(@Param('name') name) {
        await once(events, name);
        return NEVER;
      }
    }
    const { open, expectUsed } = await start(Feed, { concurrency: 2 });
    const [a, b] = [new AbortController(), new AbortController()];
    const replies = Promise.allSettled([
      open('GET', '/a', { signal: a.signal }),
      open('GET', '/b', { signal: b.signal }),
    ]);
    await expectUsed(2);
    a.abort();
    events.emit('a');
    await expectUsed(1);
    b.abort();
    events.emit('b');
    await expectUsed(0);
    await replies;
  });

  it('keeps nothing of requests that time out beside a promise that never settles', async () => {
    setFlagsFromString('--expose-gc');
    const collectGarbage = runInNewContext('gc');
    const events = new EventEmitter();
    const requests: WeakRef<object>[] = [];
    @Controller()
    class Chat {
      @Get()
      @timeoutOn(events)
      @RateLimit('p')
      async get(@Req() request) {
        const isFirst = requests.push(new WeakRef(request)) === 1;
        await new Promise(setImmediate);
        events.emit('time up');
        await (isFirst ? once(events, 'never') : new Promise(setImmediate));
      }
    }
    const { get, expectUsed } = await start(Chat, { concurrency: 50 });
    expect(new Set(await statuses(20, () => get('/')))).toEqual(new Set([408]));
    await expectUsed(1);
    collectGarbage();
    // The server keeps the last request of each connection.
    expect(requests.filter((request) => request.deref()).length).toBeLessThan(5);
  });

  it('shows neither the handler nor its pipes an argument that they did not ask for', async () => {
    const piped: unknown[] = [];
    @Controller()
    class Chat {
      @Get()
      @UsePipes({ transform: (value) => (piped.push(value), value) })
      @RateLimit('p')
      @metered
      get(@Query('name') name, other = 'default', ...rest) {
        return { name, other, rest, used: 1 };
      }
    }
    const { get, module, expectUsed } = await start(Chat);
    expect((await get('/?name=ann')).body).toEqual({
      name: 'ann',
      other: 'default',
      rest: [],
      used: 1,
    });
    expect(piped).toEqual(['ann']);
    expect(module.get(Chat).get('bob', 'given', 3)).toMatchObject({ other: 'given', rest: [3] });
    await expectUsed(1, 1);
  });
});
