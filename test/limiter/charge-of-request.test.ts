import { inspect } from 'node:util';
import {
  applyDecorators,
  type CanActivate,
  Controller,
  type ExecutionContext,
  Module,
  type NestInterceptor,
  Post,
  UseGuards,
  UseInterceptors,
} from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import {
  CustomStore,
  LimiterService,
  MemoryStore,
  RateLimit,
  RateLimitModule,
  type RateLimitOptions,
  type Reservation,
  Reserved,
  TokenCost,
  WaitForBudget,
} from 'nestjs-token-limiter';
import { catchError, map, merge, mergeMap, NEVER, of, retry, throwError } from 'rxjs';
import { describe, expect, it, vi } from 'vitest';
import { HOUR, proceed, skip, stopTime } from '../outages/support.js';
import { FaultyBackend } from '../support/faulty-backend.js';
import { post } from '../support/no-socket.js';

const ADDRESS = '127.0.0.1';
const daily = (limit: number, more = {}) => ({ limit, window: '1d', ...more }) as any;

const guard = (canActivate: CanActivate['canActivate']) => UseGuards({ canActivate });
const interceptor = (intercept: NestInterceptor['intercept']) => UseInterceptors({ intercept });
const reserved: MethodDecorator = (target, method) => Reserved()(target, method, 0);
const signIn = guard((context: ExecutionContext) => {
  context.switchToHttp().getRequest().user = { id: 'ann' };
  return true;
});

/** An app with one route, which has the policy `api`. */
async function serve(
  options: RateLimitOptions,
  decorators: MethodDecorator[],
  handler: (...args: any[]) => unknown = () => {},
) {
  stopTime();
  @Controller()
  class Routes {
    @Post()
    @applyDecorators(RateLimit('api'), ...decorators)
    handle(...args: unknown[]) {
      return handler(...args);
    }
  }
  const limits = RateLimitModule.forRoot({ store: new MemoryStore(), clock: Date.now, ...options });
  @Module({ imports: [limits], controllers: [Routes] })
  class Root {}
  const app = await (await NestFactory.create(Root, { logger: false, abortOnError: false })).init();
  const limiter = app.get(LimiterService);
  return {
    limiter,
    ask: async () => {
      const connection = post(app, '', {});
      await proceed();
      return Object.assign(connection, { status: () => Number(connection.received.slice(9, 12)) });
    },
    used: async (policy = 'api', caller = ADDRESS) => {
      await proceed();
      return (await limiter.usage(policy, caller)).map(({ used }) => used);
    },
    watch: () => {
      const charges: object[] = [];
      limiter.charges$.subscribe(({ cost, estimated }) => charges.push({ ...cost, estimated }));
      return charges;
    },
  };
}

describe('a request to a handler with @Reserved() and no @TokenCost', () => {
  const policies = { api: daily(2) };

  it('keeps its charge if a guard turns it away', async () => {
    const { ask } = await serve({ policies }, [reserved, guard(() => false)]);
    const answers = [await ask(), await ask(), await ask()];
    expect(answers.map(({ status }) => status())).toEqual([403, 403, 429]);
  });

  it('gets it back if a cache answers after the guards', async () => {
    const { ask, used } = await serve({ policies }, [reserved, interceptor(() => of('Cached'))]);
    expect((await ask()).status()).toBe(201);
    expect(await used()).toEqual([0]);
  });

  it('gets it back if it passes a slow guard, and then never starts', async () => {
    const slow = guard(() => new Promise((resolve) => setTimeout(resolve, 1.5 * HOUR, true)));
    const decorators = [reserved, slow, interceptor(() => NEVER)];
    const { ask, used, watch } = await serve({ policies }, decorators);
    watch();
    await ask();
    await skip(1.5 * HOUR);
    expect(await used()).toEqual([1]);
    await skip(HOUR);
    expect(await used()).toEqual([0]);
  });
});

describe('a request that waits in line', () => {
  async function serveFull(
    cost: Parameters<typeof TokenCost>[0],
    window = '2h',
    store?: CustomStore,
  ) {
    const policies = { plan: daily(1000), api: { key: 'global', limit: 1000, window } };
    const decorators = [TokenCost(cost), WaitForBudget({ maxWait: '3h' })];
    const app = await serve(
      { always: 'plan', policies, ...(store && { store }) } as RateLimitOptions,
      decorators,
    );
    await app.limiter.consume('api', { cost: 1000 });
    return app;
  }

  it.each([
    ['gets back its estimate', { estimate: 600, actual: () => 40 }, 0],
    ['keeps its plain cost', 600, 600],
  ])('%s on always if it leaves', async (_, cost, left) => {
    const { ask, used, watch } = await serveFull(cost);
    watch();
    const request = await ask();
    expect(await used('plan')).toEqual([600]);
    request.destroy();
    expect(await used('plan')).toEqual([left]);
  });

  it('pays its estimate on always, though that was given back after an hour', async () => {
    const { ask, used, watch } = await serveFull({ estimate: 600, actual: () => undefined });
    const charges = watch();
    const request = await ask();
    await skip(HOUR);
    expect(await used('plan')).toEqual([0]);
    await skip(HOUR);
    expect(request.status()).toBe(201);
    expect(await used('plan')).toEqual([600]);
    expect(charges).toEqual([{ tokens: 600, estimated: true }]);
  });

  it('pays it if its turn comes while that refund is on its way', async () => {
    const store = new CustomStore(new FaultyBackend());
    const cost = { estimate: 600, actual: () => undefined };
    const { ask, used, watch } = await serveFull(cost, '3599999ms', store);
    watch();
    const request = await ask();
    await skip(HOUR);
    await proceed();
    expect(request.status()).toBe(201);
    expect(await used('plan')).toEqual([600]);
  });
});

describe('a try that throws', () => {
  const fail = () => Promise.reject(new Error('Failed'));
  const retries = interceptor((_, next) => next.handle().pipe(retry(1)));

  it('is priced before the next one is charged', async () => {
    const cost = TokenCost({ estimate: 10, actualOnError: () => proceed().then(() => 0) });
    const handler = vi.fn().mockImplementationOnce(fail);
    const { ask } = await serve({ policies: { api: daily(10) } }, [cost, retries], handler);
    const request = await ask();
    await proceed();
    expect(request.status()).toBe(201);
  });

  it('is not run again, even at an estimate of 0, once it has overrun the limit', async () => {
    const cost = TokenCost({ estimate: 0, actualOnError: () => 11 });
    const { ask } = await serve({ policies: { api: daily(10) } }, [cost, retries], fail);
    expect((await ask()).status()).toBe(429);
  });

  it('pays what actualOnError gives, whatever extensions are still on their way', async () => {
    const decorators = [reserved, TokenCost({ estimate: 10, actualOnError: () => 3 })];
    const backend = new FaultyBackend();
    const options = { store: new CustomStore(backend), policies: { api: daily(100) } };
    const { ask, used } = await serve(options, decorators, (reservation) => {
      for (let count = 0; count < 3; count++) void reservation.extend(20);
      return fail();
    });
    await ask();
    for (let turn = 0; turn < 5; turn++) await proceed();
    expect(await used()).toEqual([3]);
  });

  async function serveFailing(options: RateLimitOptions, onError: () => number) {
    const reservations: Reservation[] = [];
    const decorators = [reserved, TokenCost({ estimate: 100, actualOnError: onError })];
    const app = await serve(options, decorators, (each) => reservations.push(each) && fail());
    return {
      ...app,
      settle: (cost: number) => reservations[0].settle(cost),
      extend: (cost: number) => reservations[0].extend(cost),
    };
  }

  it('can be extended from what actualOnError gave', async () => {
    const { ask, extend, used } = await serveFailing({ policies: { api: daily(100) } }, () => 30);
    await ask();
    await extend(5);
    expect(await used()).toEqual([35]);
  });

  it('is emitted once if it is settled while its refund is on its way', async () => {
    const backend = new FaultyBackend();
    const options = { store: new CustomStore(backend), policies: { api: daily(100) } };
    const { ask, settle, used, watch } = await serveFailing(options, () => {
      setImmediate(() => settle(50));
      backend.travel = proceed;
      return 30;
    });
    const charges = watch();
    await ask();
    await used();
    expect(await used()).toEqual([50]);
    expect(charges).toEqual([{ tokens: 50, estimated: false }]);
  });

  it('gets back from a bucket only what has not refilled, over two refunds', async () => {
    const api = daily(200, { algorithm: 'token-bucket', window: '20h' });
    const { ask, settle, used, limiter } = await serveFailing({ policies: { api } }, () => 30);
    await ask();
    await skip(2 * HOUR);
    await limiter.consume('api', ADDRESS, { cost: 100 });
    await settle(0);
    expect(await used()).toEqual([100]);
  });
});

it('keeps the first settle of a request that is open for over an hour', async () => {
  const api = [daily(100), daily(9, { unit: 'requests', count: 'successes' })];
  let held!: Reservation;
  const { ask, used, watch } = await serve({ policies: { api } }, [reserved], (reservation) => {
    held = reservation;
    return new Promise(() => {});
  });
  watch();
  await ask();
  await held.settle(5);
  await skip(HOUR);
  await held.settle(9);
  expect(await used()).toEqual([5, 1]);
});

it('emits no cost for a success on a limit of failures, even after an hour', async () => {
  const policies = { api: daily(100, { unit: 'tokens', count: 'failures' }) };
  const slow = () => new Promise((resolve) => setTimeout(resolve, 1.5 * HOUR));
  const cost = TokenCost({ estimate: 5, actual: () => 60 });
  const { ask, watch } = await serve({ policies }, [cost], slow);
  const charges = watch();
  await ask();
  await skip(1.5 * HOUR);
  await proceed();
  expect(charges).toMatchObject([{ tokens: 5 }, { tokens: -5 }]);
});

it('emits only the failed attempt of a request whose handler never starts', async () => {
  const cost = TokenCost({ estimate: { tokens: 5, cents: 9 }, actual: () => 1 });
  const decorators = [cost, interceptor(() => throwError(() => new Error('Failed')))];
  const api = daily(100, { unit: 'tokens', count: 'failures' });
  const { ask, watch } = await serve({ policies: { api } }, decorators);
  const charges = watch();
  await ask();
  expect(charges).toEqual([{ tokens: 5, estimated: true }]);
});

it('adds an extension that comes after actualOnError to its cost', async () => {
  let kept: Reservation;
  const decorators = [reserved, TokenCost({ estimate: 20, actualOnError: () => 3 })];
  const { ask, used } = await serve(
    { policies: { api: daily(100) } },
    decorators,
    async (reservation) => {
      await (kept = reservation).extend(10);
      throw new Error('Failed');
    },
  );
  await ask();
  expect(await used()).toEqual([3]);
  await kept!.extend(5);
  expect(await used()).toEqual([8]);
});

it('shows the refund of an early limit in the headers of a late refusal', async () => {
  const api = [daily(10, { name: 'early' }), daily(1, { name: 'late', key: 'user' })];
  const { ask } = await serve({ policies: { api } }, [signIn]);
  await ask();
  expect((await ask()).received).toMatch(/429.*"early";[^,]*\br=9\b/s);
});

it('shows an early limit as it was last heard of, if its refund has to wait', async () => {
  const backend = new FaultyBackend();
  const early = daily(10, { name: 'early', onStoreError: 'allow' });
  const api = [early, daily(10, { key: 'user', onStoreError: 'deny' })];
  const breaks = guard(() => Boolean((backend.state = 'down')));
  const options = { store: new CustomStore(backend), policies: { api } };
  const { ask } = await serve(options, [signIn, breaks]);
  const request = await ask();
  await proceed();
  expect(request.received).toMatch(/503.*"early";[^,]*\br=9\b/s);
});

it('tells the store of a request in an outage, though its second try got a 503', async () => {
  const backend = new FaultyBackend();
  const count = daily(10, { name: 'count', unit: 'requests', count: 'successes' });
  const api = [count, daily(10, { name: 'cost', onStoreError: 'deny' })];
  const breaks = guard(() => Boolean((backend.state = 'down')));
  const ignoreErrors = catchError(() => NEVER);
  const hedge = interceptor((_, next) => merge(next.handle(), next.handle().pipe(ignoreErrors)));
  const options = { store: new CustomStore(backend), policies: { api }, storeTimeout: '1h' };
  const { ask, used, limiter } = await serve(
    options as any,
    [reserved, breaks, hedge],
    () => NEVER,
  );
  await ask();
  backend.state = 'up';
  await limiter.health();
  await skip(HOUR + 1000);
  expect(await used()).toEqual([1, 1]);
});

it.each([
  ['is settled at once', true, daily(10)],
  ['can be taken back only by a late limit', false, [daily(10), daily(10, { key: 'user' })]],
])('does not listen to the response of a request that %s', async (_, isWatched, api) => {
  const counts: number[] = [];
  const count = interceptor((context, next) => {
    counts.push(context.switchToHttp().getResponse().listenerCount('close'));
    return next.handle();
  });
  const skips = vi.fn().mockReturnValueOnce(true);
  const { ask, watch } = await serve({ skip: skips, policies: { api } }, [signIn, count]);
  if (isWatched) watch();
  await ask();
  await ask();
  expect(counts).toEqual([counts[0], counts[0]]);
});

it("passes on the closing of a handler's stream after a read has failed", async () => {
  const source = {
    [Symbol.asyncIterator]: () => source,
    next: () => Promise.reject(new Error('Broken')),
    return: vi.fn(),
  };
  const consumer = interceptor((_, next) =>
    next.handle().pipe(mergeMap((stream) => stream.next().catch(() => stream.return()))),
  );
  const decorators = [TokenCost({ estimate: 5, actual: () => 1 }), consumer];
  await (await serve({ policies: { api: daily(10) } }, decorators, () => source)).ask();
  expect(source.return).toHaveBeenCalled();
});

it("shows nothing of the request to an interceptor that logs a handler's stream", async () => {
  let logged = '';
  const log = (stream: unknown) => (logged = JSON.stringify(stream) + inspect(stream, false, 9));
  const decorators = [
    TokenCost({ estimate: 5, actual: () => 1 }),
    interceptor((_, next) => next.handle().pipe(map(log))),
  ];
  const { ask } = await serve({ policies: { api: daily(10) } }, decorators, async function* () {});
  expect((await ask()).status()).toBe(201);
  expect(logged).not.toContain(ADDRESS);
});

it('leaves no timer for a request whose quota with alerts was skipped late', async () => {
  const api = { limit: 100, period: 'day', alertAt: [0.8] } as any;
  const { ask, used } = await serve({ skip: ({ user }) => !!user, policies: { api } }, [signIn]);
  await ask();
  const timers = vi.getTimerCount();
  expect((await ask()).status()).toBe(201);
  expect(await used()).toEqual([0]);
  expect(vi.getTimerCount()).toBe(timers);
});
