import { EventEmitter, once } from 'node:events';
import { connect } from 'node:net';
import { Readable } from 'node:stream';
import { Controller, Get, Res, Sse, UseGuards, UseInterceptors } from '@nestjs/common';
import { RateLimit, Reserved, TokenCost } from 'nestjs-token-limiter';
import { concat, map, NEVER, of, throwError } from 'rxjs';
import { describe, expect, it } from 'vitest';
import { PLATFORMS, startApp, statuses } from '../support/app.js';
import { leftIn, perMinute } from '../support/controllers.js';

const policies = { p: [perMinute(5000), perMinute(10, { unit: 'requests' }), { concurrency: 1 }] };
const usage = (item) => (item?.data ?? item)?.used;

/** Sends whatever async iterable a handler returns, which Nest 11 does not do by itself. */
const sendLines = {
  intercept: (context, next) =>
    next.handle().pipe(
      map(async (items: AsyncIterable<unknown>) => {
        const reply = context.switchToHttp().getResponse();
        const response = reply.raw ?? reply;
        for await (const item of items) {
          if (response.destroyed) break;
          response.write(`${JSON.stringify(item)}\n`);
        }
        response.end();
      }),
    ),
};

describe.each(PLATFORMS)('on %s', (platform) => {
  /** On Express, the model in test/money covers it. */
  const isUnmodelled = platform === 'fastify';

  /** Serves `handle` under a reservation of 1,000 tokens and one slot. */
  async function start(handle, { actual = usage, route = Get(), decorate = () => {} } = {}) {
    @Controller()
    class Chat {
      @decorate
      @route
      @RateLimit('p')
      @TokenCost({ estimate: 1000, actual })
      chat(@Reserved() reservation, @Res({ passthrough: true }) reply) {
        return handle(reservation, reply);
      }
    }
    const app = await startApp({ platform, controllers: [Chat], options: { policies } });
    const used = async () =>
      (await app.limiter.peek('p', '127.0.0.1')).limits.map(
        ({ limit, remaining }) => limit - remaining,
      );
    return {
      ...app,
      used,
      expectUsed: (tokens, requests = 1, slots = 0) =>
        expect.poll(used, { timeout: 20_000 }).toEqual([tokens, requests, slots]),
    };
  }

  /** Starts a request, and leaves when the first of the body has come. */
  async function leaveMidStream(open) {
    const controller = new AbortController();
    const response = await open('GET', '/', { signal: controller.signal });
    await response.body.getReader().read();
    controller.abort();
  }

  it.runIf(isUnmodelled).each([
    ['a value', () => ({ used: 300 }), 300],
    ['a promise', async () => ({ used: 300 }), 300],
    ['an overrun', () => ({ used: 4000 }), 4000],
    ['a result with no usage', () => ({}), 1000],
    ['an Observable, by its last cost', () => of({ used: 100 }, { used: 200 }, {}), 200],
    ['a throw', () => Promise.reject(new Error('upstream')), 1000],
    [
      'an Observable that fails',
      () =>
        concat(
          of({ used: 100 }),
          throwError(() => new Error('upstream')),
        ),
      1000,
    ],
    [
      'a handler that settles first',
      (reservation) => reservation.settle(7).then(() => ({ used: 300 })),
      7,
    ],
  ])('settles %s', async (_, handle, tokens) => {
    const { get, expectUsed } = await start(handle);
    await get('/');
    await expectUsed(tokens);
  });

  it('follows an async iterable that an Observable emits', async () => {
    async function* items() {
      yield* [{ used: 3 }, { used: 7 }];
    }
    const decorate = UseInterceptors(sendLines);
    const { get, expectUsed } = await start(() => of(items()), { decorate });
    await get('/');
    await expectUsed(7);
  });

  it('does not watch a response that cannot change what its request pays', async () => {
    @Controller()
    class Plain {
      @Get('free')
      free(@Res({ passthrough: true }) reply) {
        return (reply.raw ?? reply).listenerCount('close');
      }

      @Get('limited')
      @RateLimit(perMinute(5), perMinute(5, { key: 'global' }))
      limited(@Res({ passthrough: true }) reply) {
        return this.free(reply);
      }
    }
    const { get } = await startApp({ platform, controllers: [Plain] });
    expect((await get('/limited')).body).toEqual((await get('/free')).body);
  });

  it('waits for an async actual, in the order of the items', async () => {
    const actual = async ({ used }) =>
      used === 100 ? new Promise((resolve) => setImmediate(resolve, used)) : used;
    const { get, expectUsed } = await start(() => of({ used: 100 }, { used: 200 }), { actual });
    await get('/');
    await expectUsed(200);
  });

  it.each([
    () => {
      throw new Error('line\nbreak');
    },
    () => Promise.reject(new Error('async')),
    () => -1,
  ])('logs a fault in actual, keeps the estimate, and still answers (%#)', async (actual) => {
    const { get, expectUsed, logs } = await start(() => 'fine', { actual });
    expect(await get('/')).toMatchObject({ status: 200, body: 'fine' });
    await expectUsed(1000);
    expect(logs.error).toEqual([
      expect.stringMatching(/^The actual cost of Chat\.chat failed: [^\n]+$/),
    ]);
  });

  it.runIf(isUnmodelled)(
    'refunds nothing for a stream on part of which actual failed',
    async () => {
      const actual = (item) => item.usage.total;
      const { get, expectUsed } = await start(() => of({ usage: { total: 100 } }, {}), { actual });
      await get('/');
      await expectUsed(1000);
    },
  );

  it('shows actual the handler’s own result, inside other interceptors', async () => {
    const envelope = {
      intercept: (_context, next) => next.handle().pipe(map((result) => ({ result }))),
    };
    const { get, expectUsed } = await start(() => ({ used: 300 }), {
      decorate: UseInterceptors(envelope),
    });
    expect((await get('/')).body).toEqual({ result: { used: 300 } });
    await expectUsed(300);
  });

  it.runIf(isUnmodelled)(
    'gives back request counts on cancel, and holds the slot to the end',
    async () => {
      const app = await start((reservation) => reservation.cancel().then(() => app.used()));
      expect((await app.get('/')).body).toEqual([0, 0, 1]);
      await app.expectUsed(0, 0);
    },
  );

  describe('an @Sse stream', () => {
    const events = (...used) => of(...used.map((each) => ({ data: { used: each } })));

    it('settles at its last cost', async () => {
      const { get, expectUsed } = await start(() => events(100, 250), { route: Sse() });
      expect(leftIn(await get('/'))).toMatchObject({ 'p-ip-tokens-60s': 4000 });
      await expectUsed(250);
    });

    it.each([
      [100, 1000],
      [1500, 1500],
    ])('that is cut after %i tokens keeps %i, and frees its slot', async (seen, tokens) => {
      const { open, expectUsed } = await start(async () => concat(events(seen), NEVER), {
        route: Sse(),
      });
      await leaveMidStream(open);
      await expectUsed(tokens);
    });
  });

  describe('an async iterable', () => {
    const decorate = UseInterceptors(sendLines);
    const routeOptions = { decorate, route: Get() };

    async function* twoItems() {
      yield { used: 100 };
      yield { used: 250 };
    }

    it.each([
      ['a generator', twoItems],
      ['a Node stream', () => Readable.from(twoItems())],
      ['a web stream', () => Readable.toWeb(Readable.from(twoItems()))],
    ])('that is %s settles at its last cost, and stays of its kind', async (_, handle) => {
      let result;
      const spy = {
        intercept: (_context, next) => next.handle().pipe(map((items) => (result = items))),
      };
      const { get, expectUsed } = await start(handle, {
        decorate: UseInterceptors(sendLines, spy),
      });
      expect((await get('/')).body).toBe('{"used":100}\n{"used":250}\n');
      await expectUsed(250);
      const original = handle();
      expect([result instanceof Readable, result instanceof ReadableStream]).toEqual([
        original instanceof Readable,
        original instanceof ReadableStream,
      ]);
    });

    it.each([
      [200, 1000],
      [1500, 1500],
    ])('that reports %i after the client left keeps %i', async (late, tokens) => {
      const upstream = new EventEmitter();
      async function* slow() {
        try {
          yield { used: 100 };
          yield { used: (await once(upstream, 'usage'))[0] };
        } finally {
          upstream.emit('closed');
        }
      }
      const { open, expectUsed } = await start(slow, routeOptions);
      await leaveMidStream(open);
      await expectUsed(1000);
      const closed = once(upstream, 'closed');
      upstream.emit('usage', late);
      await closed;
      await expectUsed(tokens);
    });
  });

  it('holds the slot of an @Res() handler until its response ends, and settles after that', async () => {
    let held;
    @Controller()
    class Manual {
      @Get()
      @RateLimit('p')
      @TokenCost(1000)
      chat(@Reserved() reservation, @Res() reply) {
        (reply.raw ?? reply).write('first');
        held = reservation;
      }
    }
    const { open, get, limiter } = await startApp({
      platform,
      controllers: [Manual],
      options: { policies },
    });
    const left = async () =>
      (await limiter.peek('p', '127.0.0.1')).limits.map(({ remaining }) => remaining);
    const controller = new AbortController();
    await open('GET', '/', { signal: controller.signal });
    expect(await get('/')).toMatchObject({
      status: 429,
      headers: { 'retry-after': '1' },
      body: { violated: ['p-ip-concurrency'] },
    });
    controller.abort();
    await expect.poll(left).toEqual([4000, 9, 1]);
    await held.settle(10);
    expect(await left()).toEqual([4990, 9, 1]);
  });

  /** Sends requests down one connection, and gives the function that cuts it and waits for the server to notice. */
  async function sendRaw({ app, port }, count = 1) {
    const accepted = once(app.getHttpServer(), 'connection');
    const socket = connect(port, '127.0.0.1');
    socket.write('GET / HTTP/1.1\r\nHost: localhost\r\n\r\n'.repeat(count));
    const [serverSide] = await accepted;
    return async () => {
      const closed = new Promise((resolve) => serverSide.once('close', resolve));
      socket.destroy();
      await closed;
    };
  }

  it('holds the slot of a handler that runs on after its client left, and settles its result', async () => {
    const upstream = new EventEmitter();
    const app = await start(async () => (await once(upstream, 'reply'))[0]);
    const leave = await sendRaw(app);
    await app.expectUsed(1000, 1, 1);
    await leave();
    expect(await app.used()).toEqual([1000, 1, 1]);
    upstream.emit('reply', { used: 300 });
    await app.expectUsed(300);
  });

  it('frees the slot of a client that left while a guard was at work', async () => {
    const gate = new EventEmitter();
    const slowGuard = {
      canActivate: () => (gate.emit('reached'), once(gate, 'open').then(() => true)),
    };
    const app = await start(() => ({ used: 300 }), { decorate: UseGuards(slowGuard) });
    const reached = once(gate, 'reached');
    const leave = await sendRaw(app);
    await reached;
    await leave();
    gate.emit('open');
    await app.expectUsed(300);
  });

  it.runIf(isUnmodelled)(
    'frees the slot and the estimate when an interceptor answers in the handler’s place',
    async () => {
      const { get, expectUsed } = await start(() => ({ used: 300 }), {
        decorate: UseInterceptors({ intercept: () => of('cached') }),
      });
      expect(await statuses(2, () => get('/'))).toEqual([200, 200]);
      await expectUsed(0, 2);
    },
  );

  it('frees the slots of pipelined requests whose connection is cut', async () => {
    @Controller()
    class Silent {
      @Get()
      @RateLimit('slots')
      get(@Res() _reply) {}
    }
    const app = await startApp({
      platform,
      controllers: [Silent],
      options: { policies: { slots: { concurrency: 30 } } },
    });
    const left = async () => (await app.limiter.peek('slots', '127.0.0.1')).remaining;
    const leave = await sendRaw(app, 20);
    await expect.poll(left).toBe(10);
    await leave();
    await expect.poll(left).toBe(30);
  });

  describe('count', () => {
    const gate = new EventEmitter();
    async function startCounting(limit, ...guards) {
      @Controller()
      class Login {
        @Get(['', ':status'])
        @UseGuards(...guards)
        @RateLimit('p')
        async get(@Res({ passthrough: true }) reply) {
          const { status } = (reply.request ?? reply.req).params;
          if (status === 'throw') throw new Error('failed');
          reply.status(Number(status ?? (gate.emit('reached'), await once(gate, 'answer'))[0]));
        }
      }
      const app = await startApp({
        platform,
        controllers: [Login],
        options: { policies: { p: limit }, clock: () => 0 },
      });
      return { ...app, left: async () => (await app.limiter.peek('p', '127.0.0.1')).remaining };
    }

    it.each([
      ['failures', [9, 9, 8, 7]],
      ['successes', [8, 7, 7, 7]],
    ])('of %s goes by throws and statuses from 400', async (count, expected) => {
      const { get, left } = await startCounting(perMinute(9, { count }));
      const found = [];
      for (const path of ['/200', '/399', '/400', '/throw']) found.push(await get(path).then(left));
      expect(found).toEqual(expected);
    });

    it.each(['failures', 'successes'])('of %s keeps the charge of an abort', async (count) => {
      const app = await startCounting(perMinute(9, { count }));
      const reached = once(gate, 'reached');
      const leave = await sendRaw(app);
      await reached;
      await leave();
      gate.emit('answer', count === 'failures' ? 200 : 500);
      await app.get(count === 'failures' ? '/200' : '/500');
      expect(await app.left()).toBe(8);
    });

    it('takes a guard’s refusal for a failure, even where a redirect answers it', async () => {
      const redirecting = {
        canActivate: (context) => (context.switchToHttp().getResponse().status(304).send(), false),
      };
      const { get, left } = await startCounting(perMinute(9, { count: 'failures' }), redirecting);
      expect((await get('/200')).status).toBe(304);
      expect(await left()).toBe(8);
    });

    it('starts no block while the charge that is in the way may still be refunded', async () => {
      const { get } = await startCounting(perMinute(1, { count: 'failures', blockFor: '1h' }));
      const reached = once(gate, 'reached');
      const inFlight = get('/');
      await reached;
      expect((await get('/200')).body.retryAfterMs).toBe(60_000);
      gate.emit('answer', 200);
      await inFlight;
      expect((await get('/401')).status).toBe(401);
      expect((await get('/200')).body.retryAfterMs).toBe(3_600_000);
    });
  });
});
