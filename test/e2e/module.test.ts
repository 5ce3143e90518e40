import { Controller, Get, Injectable, Module, Req, Scope, UseGuards } from '@nestjs/common';
import { APP_GUARD } from '@nestjs/core';
import { Test } from '@nestjs/testing';
import {
  LimiterFactory,
  LimiterService,
  RATE_LIMIT_OPTIONS,
  RateLimit,
  RateLimitGuard,
  RateLimitModule,
  Reserved,
  SkipRateLimit,
  TokenCost,
} from 'nestjs-token-limiter';
import { describe, expect, it, onTestFinished } from 'vitest';
import { PLATFORMS, startApp, statuses } from '../support/app.js';
import { as, leftIn, perMinute, routeWith, TokenGuard } from '../support/controllers.js';

describe('forRootAsync', () => {
  const options = { policies: { p: perMinute(7) } };
  @Injectable()
  class Config {
    async createRateLimitOptions() {
      return options;
    }
  }
  @Module({ providers: [Config], exports: [Config] })
  class ConfigModule {}

  it.each([
    [
      'useFactory',
      {
        imports: [ConfigModule],
        inject: [Config],
        useFactory: (config) => config.createRateLimitOptions(),
      },
    ],
    ['useClass', { useClass: Config }],
    ['useExisting', { imports: [ConfigModule], useExisting: Config }],
  ])('takes %s, and provides to every module', async (_, source) => {
    @Module({
      providers: [
        {
          provide: 'parts',
          inject: [LimiterService, LimiterFactory, RATE_LIMIT_OPTIONS],
          useFactory: (...parts) => parts,
        },
      ],
    })
    class Feature {}
    const module = await Test.createTestingModule({
      imports: [Feature, RateLimitModule.forRootAsync(source)],
    }).compile();
    const [limiter, factory, given] = module.get('parts');
    expect((await limiter.consume('p', 'key')).remaining).toBe(6);
    expect(factory).toBeInstanceOf(LimiterFactory);
    expect(given).toBe(options);
  });

  it('needs exactly one source', () => {
    expect(() => RateLimitModule.forRootAsync({})).toThrow(/exactly one of/);
    expect(() => RateLimitModule.forRootAsync({ useClass: Config, useExisting: Config })).toThrow(
      /exactly one of/,
    );
  });

  it('refuses to be imported twice', async () => {
    await expect(
      startApp({ imports: [RateLimitModule.forRoot({ always: perMinute(1) })] }),
    ).rejects.toThrow(/imported twice/);
  });
});

describe('in a test', () => {
  @Controller()
  class Chat {
    @Get()
    @RateLimit(perMinute(0))
    @TokenCost(() => 1)
    async get(@Reserved() reservation) {
      await reservation.settle(1);
      return reservation.decision.allowed;
    }
  }

  async function fetchFrom(builder) {
    const app = (await builder.compile()).createNestApplication({
      logger: false,
      forceCloseConnections: true,
    });
    onTestFinished(() => app.close());
    await app.listen(0, '127.0.0.1');
    return fetch(await app.getUrl());
  }

  it('can be turned off by overriding its options', async () => {
    const builder = Test.createTestingModule({
      imports: [RateLimitModule.forRoot()],
      controllers: [Chat],
    });
    const response = await fetchFrom(
      builder.overrideProvider(RATE_LIMIT_OPTIONS).useValue({ enabled: false }),
    );
    expect([response.status, await response.text(), response.headers.get('ratelimit')]).toEqual([
      200,
      'true',
      null,
    ]);
  });

  it('is not needed to compile a controller, but is to serve it', async () => {
    const builder = () => Test.createTestingModule({ controllers: [Chat] });
    expect((await builder().compile()).get(Chat)).toBeInstanceOf(Chat);
    expect((await fetchFrom(builder())).status).toBe(500);
  });
});

describe.each(PLATFORMS)('on %s', (platform) => {
  const start = (setup) => startApp({ platform, ...setup });

  @Controller('plain')
  class Plain {
    @Get('a')
    a() {}
    @Get('b')
    b() {}
    @Get('own')
    @RateLimit(perMinute(5))
    own() {}
    @Get('free')
    @SkipRateLimit()
    free() {}
    @Get('unlimited')
    @RateLimit([])
    unlimited() {}
  }

  it('counts an inline default per handler, and always for the whole app', async () => {
    const { get } = await start({
      controllers: [Plain],
      options: { default: perMinute(3), always: perMinute(10) },
    });
    expect(leftIn(await get('/plain/a'))).toEqual({
      'always-ip-requests-60s': 9,
      'ip-requests-60s': 2,
    });
    expect(leftIn(await get('/plain/b'))).toEqual({
      'always-ip-requests-60s': 8,
      'ip-requests-60s': 2,
    });
    expect(leftIn(await get('/plain/own'))).toEqual({
      'always-ip-requests-60s': 7,
      'ip-tokens-60s': 4,
    });
    expect(leftIn(await get('/plain/free'))).toEqual({});
    expect(leftIn(await get('/plain/unlimited'))).toEqual({ 'always-ip-requests-60s': 6 });
  });

  it('shares a named policy, and charges it once however often it is named', async () => {
    const options = { policies: { api: perMinute(9) }, default: 'api', always: 'api' };
    const { get } = await start({ controllers: [Plain], options });
    await get('/plain/a');
    expect(leftIn(await get('/plain/b'))).toEqual({ 'api-ip-tokens-60s': 7 });
  });

  it('takes the nearest decorator, and adds up two on one target', async () => {
    @Controller()
    @RateLimit(perMinute(9, { name: 'class' }))
    class Near {
      @Get('class')
      inherits() {}
      @Get('method')
      @RateLimit(perMinute(9, { name: 'first' }))
      @RateLimit(perMinute(9, { name: 'second' }), [perMinute(9, { name: 'third' })])
      own() {}
    }
    @Controller('skipped')
    @SkipRateLimit()
    class Skipped extends Near {}
    const options = { default: perMinute(9), always: perMinute(9, { name: 'always' }) };
    const { get } = await start({ controllers: [Near, Skipped], options });
    const names = async (path) => Object.keys(leftIn(await get(path)));
    expect(await names('/class')).toEqual(['always', 'class']);
    expect(await names('/method')).toEqual(['always', 'first', 'second', 'third']);
    expect(await names('/skipped/class')).toEqual([]);
    expect(await names('/skipped/method')).toEqual(['first', 'second', 'third']);
  });

  it('keeps apart controllers that share a name and an inherited method', async () => {
    class Base {
      @Get()
      @RateLimit(perMinute(1))
      list() {}
    }
    const controllers = ['a', 'b'].map((path) => {
      @Controller(path)
      class Items extends Base {}
      return Items;
    });
    const { get } = await start({ controllers });
    expect(await statuses(4, (n) => get(n % 2 ? '/a' : '/b'))).toEqual([200, 200, 429, 429]);
  });

  it('never charges twice when the guard is bound again', async () => {
    const { get } = await start({
      controllers: [
        routeWith(
          UseGuards(RateLimitGuard),
          RateLimit(perMinute(9), perMinute(9, { key: 'global' })),
        ),
      ],
      providers: [{ provide: APP_GUARD, useClass: RateLimitGuard }],
      configure: (app) => app.useGlobalGuards(app.get(RateLimitGuard), new RateLimitGuard()),
    });
    expect(Object.values(leftIn(await get('/')))).toEqual([8, 8]);
  });

  it('keeps two apps with one controller apart', async () => {
    const controllers = [routeWith(RateLimit(perMinute(9, { key: 'global' })))];
    const [first, second] = [await start({ controllers }), await start({ controllers })];
    await first.get('/');
    expect(
      [leftIn(await first.get('/')), leftIn(await second.get('/'))].map(Object.values),
    ).toEqual([[7], [8]]);
  });

  it('limits a request-scoped controller, and a method that another decorator wraps', async () => {
    const wrapped: MethodDecorator = (_target, _key, descriptor) => {
      const { value } = descriptor;
      descriptor.value = function (...args) {
        return value.apply(this, args);
      };
    };
    @Controller({ scope: Scope.REQUEST })
    class Scoped {
      @Get()
      @UseGuards(TokenGuard)
      @wrapped
      @RateLimit(perMinute(1, { key: 'user' }))
      get() {}
    }
    const { get } = await start({ controllers: [Scoped] });
    expect(await statuses(3, (n) => get('/', as(n < 2 ? 'alice' : 'bob')))).toEqual([
      200, 429, 200,
    ]);
  });

  it('lets the service reach the guard’s budgets, and gives its refusal the retry headers', async () => {
    @Controller()
    class Usage {
      constructor(private readonly limiter: LimiterService) {}
      @Get()
      @UseGuards(TokenGuard)
      @RateLimit('p')
      spend(@Req() request) {
        return this.limiter.consume('p', request, { cost: 2 });
      }
    }
    const options = {
      policies: { p: [perMinute(5), perMinute(9, { key: 'user' })] },
      clock: () => 0,
    };
    const { get } = await start({ controllers: [Usage], options });
    expect((await get('/', as('alice'))).body.limits.map(({ remaining }) => remaining)).toEqual([
      2, 6,
    ]);
    expect(await get('/', as('alice'))).toMatchObject({
      status: 429,
      headers: { 'retry-after': '60', 'retry-after-ms': '60000' },
    });
  });
});

describe('start-up', () => {
  it.each([
    [[TokenCost(5)], /@TokenCost on Limited\.get has no limit to charge it to/],
    [[TokenCost(5), RateLimit(perMinute(9, { unit: 'requests' }))], /no limit to charge it to/],
    [
      [TokenCost(-1), RateLimit(perMinute(9))],
      /@TokenCost on Limited\.get must be a finite number/,
    ],
    [[TokenCost(undefined), RateLimit(perMinute(9))], /@TokenCost on Limited\.get must be/],
    [[TokenCost(10), RateLimit(perMinute(9))], /at most the limit "ip-tokens-60s" of 9/],
    [[TokenCost({ estimate: 10 }), RateLimit(perMinute(9))], /at most the limit/],
    [[TokenCost({ input: 1 }), RateLimit(perMinute(9))], /in the unit 'tokens'/],
    [
      [TokenCost({ actual: () => 1 }), RateLimit(perMinute(9))],
      /@TokenCost on Limited\.get must be/,
    ],
    [[TokenCost({ estimate: 1, actual: 1 }), RateLimit(perMinute(9))], /actual must be a function/],
    [[TokenCost({ estimate: 1, real: () => 1 }), RateLimit(perMinute(9))], /unknown field 'real'/],
    [[TokenCost(1), TokenCost(2), RateLimit(perMinute(9))], /two @TokenCost/],
    [
      [TokenCost(1), RateLimit(perMinute(9), perMinute(9, { unit: 'output' }))],
      /record with the units/,
    ],
    [[RateLimit(perMinute(9), perMinute(9, { unit: 'output' }))], /Add a @TokenCost with a record/],
    [
      [RateLimit(perMinute(9)), RateLimit(perMinute(5))],
      /Limited\.get: two limits are named 'ip-tokens-60s'/,
    ],
    [[RateLimit()], /@RateLimit on Limited\.get: a policy must be/],
  ])('stops on a mistake in the decorators (%#)', async (decorators, message) => {
    await expect(startApp({ controllers: [routeWith(...decorators)] })).rejects.toThrow(message);
  });

  it('refuses decorators where they mean nothing', () => {
    expect(() => TokenCost(1)(class Whole {})).toThrow(/@TokenCost on the class Whole/);
    expect(() => RateLimit(perMinute(1))(class Holder {}.prototype, 'field')).toThrow(
      /Holder\.field would never run/,
    );
    expect(() => SkipRateLimit(false)).toThrow(/takes no argument/);
  });
});
