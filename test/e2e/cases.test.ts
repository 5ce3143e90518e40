import {
  BadRequestException,
  Body,
  Controller,
  Get,
  Injectable,
  Post,
  UseGuards,
} from '@nestjs/common';
import { AuthGuard, PassportModule, PassportStrategy } from '@nestjs/passport';
import { RateLimit, SkipRateLimit, TokenCost } from 'nestjs-token-limiter';
import { Strategy } from 'passport-local';
import { describe, expect, it } from 'vitest';
import { fakeClock, PLATFORMS, startApp, statuses } from '../support/app.js';
import { from, routeWith, TokenGuard } from '../support/controllers.js';

/** Situations that users of other limiters have reported. */

const limitedRoute = (...policies: Parameters<typeof RateLimit>) =>
  routeWith(RateLimit(...policies));

describe.each(PLATFORMS)('on %s', (platform) => {
  const start = (setup: Parameters<typeof startApp>[0]) => startApp({ platform, ...setup });
  const behindProxy = { trustProxy: 1 };

  it('admits, refuses, admits and admits the four requests of the replay example', async () => {
    @Controller()
    class Chat {
      @Post()
      @RateLimit({ limit: 100, window: '10s' })
      @TokenCost(({ body }) => body.tokens)
      chat() {}
    }
    const clock = fakeClock();
    const { post } = await start({ controllers: [Chat], options: { clock: clock.read } });
    const requests = [
      [0, 50],
      [5, 60],
      [8, 40],
      [20, 30],
    ];
    const found = await statuses(4, (index) => {
      clock.now = requests[index][0] * 1000;
      return post('/', { body: { tokens: requests[index][1] } });
    });
    expect(found).toEqual([201, 429, 201, 201]);
  });

  it('ignores what a caller puts before the trusted proxy’s entry', async () => {
    const { get } = await start({
      controllers: [limitedRoute({ limit: 2, window: '1m' })],
      options: behindProxy,
    });
    expect(await statuses(3, (n) => get('/', from(`10.0.0.${n}, 203.0.113.7`)))).toEqual([
      200, 200, 429,
    ]);
  });

  it('drops the port that a proxy forwards', async () => {
    const { get } = await start({
      controllers: [limitedRoute({ limit: 1, window: '1m' })],
      options: behindProxy,
    });
    expect(await statuses(2, (n) => get('/', from(`192.0.2.1:500${n}`)))).toEqual([200, 429]);
    expect((await get('/', from('192.0.2.2:5000'))).status).toBe(200);
  });

  it.each([['ip'], [(request) => request.user?.id ?? request.ip]])(
    'groups IPv6 callers by prefix (%#)',
    async (key) => {
      const { get } = await start({
        controllers: [limitedRoute({ limit: 1, window: '1m', key })],
        options: behindProxy,
      });
      expect(await statuses(2, (n) => get('/', from(`2001:db8::${n + 1}`)))).toEqual([200, 429]);
      expect((await get('/', from('2001:db8:0:100::1'))).status).toBe(200);
    },
  );

  it('applies a named policy only where it is named', async () => {
    @Controller()
    class Shop {
      @Get('login')
      @RateLimit('auth')
      login() {}
      @Get('items')
      items() {}
    }
    const { get } = await start({
      controllers: [Shop],
      options: { policies: { auth: { limit: 2, window: '1m' } } },
    });
    expect(await statuses(3, () => get('/items'))).toEqual([200, 200, 200]);
    expect(await statuses(3, () => get('/login'))).toEqual([200, 200, 429]);
  });

  it('skips a method under a named policy on its class', async () => {
    @Controller()
    @RateLimit('one')
    class Status {
      @Get('health')
      @SkipRateLimit()
      health() {}
      @Get('other')
      other() {}
    }
    const { get } = await start({
      controllers: [Status],
      options: { policies: { one: { limit: 1, window: '1m' } } },
    });
    expect(await statuses(3, () => get('/health'))).toEqual([200, 200, 200]);
    expect(await statuses(2, () => get('/other'))).toEqual([200, 429]);
  });

  it.each([
    ['atuh', /Limited\.get.*no policy 'atuh'.*'auth'/],
    [{ limit: 1, window: 60 }, /Limited\.get: window is 60, with no unit. Write '60s'/],
    [{ limit: undefined, window: '1m' }, /Limited\.get: limit must be a whole number.*undefined/],
  ])('stops start-up on %j and names the handler', async (policy, message) => {
    const options = { policies: { auth: { limit: 1, window: '1m' } } };
    await expect(start({ controllers: [limitedRoute(policy)], options })).rejects.toThrow(message);
  });

  it('limits users after the auth guard, and addresses before it', async () => {
    @Controller()
    class Account {
      @Get()
      @UseGuards(TokenGuard)
      @RateLimit({ key: 'user', limit: 1, window: '1m' }, { limit: 5, window: '1m' })
      get() {}
    }
    const { get } = await start({ controllers: [Account], options: behindProxy });
    expect(
      await statuses(2, (n) => get('/', from('192.0.2.1', { authorization: `user ${n}` }))),
    ).toEqual([200, 200]);
    expect(await statuses(6, () => get('/', from('192.0.2.2', { authorization: 'bad' })))).toEqual([
      401, 401, 401, 401, 401, 429,
    ]);
  });

  it('lets exactly five bad logins reach the password check, and any number of good ones', async () => {
    let checks = 0;
    @Injectable()
    class Local extends PassportStrategy(Strategy) {
      async validate(username: string, password: string) {
        checks++;
        await new Promise(setImmediate);
        return password === 'right' ? { id: username } : null;
      }
    }
    @Controller()
    class Login {
      @Post()
      @UseGuards(AuthGuard('local'))
      @RateLimit({
        key: ({ body }) => body.username,
        limit: 5,
        window: '1m',
        count: 'failures',
        blockFor: '15m',
      })
      login() {}
    }
    const clock = fakeClock();
    const { post } = await start({
      imports: [PassportModule.register({})],
      controllers: [Login],
      providers: [Local],
      options: { ...behindProxy, clock: clock.read },
    });
    const login = (password: string, n = 0) =>
      post('/', { ...from(`192.0.2.${n}`), body: { username: 'alice', password } });

    expect(await statuses(20, () => login('right'))).toEqual(Array(20).fill(201));
    checks = 0;
    const attack = await Promise.all(Array.from({ length: 50 }, (_, n) => login('wrong', n)));
    expect(checks).toBe(5);
    expect(attack.filter(({ status }) => status === 429)).toHaveLength(45);
    expect((await login('right')).body.retryAfterMs).toBe(900_000);
    clock.now = 900_000;
    expect((await login('right')).status).toBe(201);
  });

  it('does not count a call that fails validation as a success', async () => {
    const phone = {
      transform(value: unknown) {
        if (typeof value !== 'string') throw new BadRequestException();
        return value;
      },
    };
    @Controller()
    class Sms {
      @Post()
      @RateLimit({ limit: 1, window: '1m', count: 'successes' })
      send(@Body('to', phone) _to: string) {}
    }
    const { post } = await start({ controllers: [Sms] });
    expect(await statuses(3, (n) => post('/', { body: n === 0 ? {} : { to: '555' } }))).toEqual([
      400, 201, 429,
    ]);
  });

  describe('with costs', () => {
    @Controller()
    class Spend {
      @Get()
      @RateLimit({ limit: 100, window: '1m' })
      @TokenCost(({ query }) => query.cost)
      get() {}
    }

    it('charges nothing for a refusal', async () => {
      const { get } = await start({ controllers: [Spend] });
      expect(await statuses(3, (n) => get(`/?cost=${[99, 2, 1][n]}`))).toEqual([200, 429, 200]);
    });

    it('says when waiting cannot help', async () => {
      const { get } = await start({ controllers: [Spend] });
      const { status, headers, body } = await get('/?cost=1024');
      expect(status).toBe(429);
      expect(body).toMatchObject({ code: 'COST_EXCEEDS_LIMIT', retryAfterMs: null });
      expect(headers).not.toHaveProperty('retry-after');
      expect(headers).not.toHaveProperty('retry-after-ms');
      expect(headers['x-should-retry']).toBe('false');
      expect((await get('/?cost=100')).status).toBe(200);
    });
  });

  it('spends none of the minute on calls that the second refuses', async () => {
    const controllers = [limitedRoute({ limit: 1, window: '1s' }, { limit: 100, window: '1m' })];
    const { get } = await start({ controllers, options: { clock: () => 0 } });
    const replies = await Promise.all(Array.from({ length: 5 }, () => get('/')));
    expect(replies.filter(({ status }) => status === 200)).toHaveLength(1);
    for (const { headers } of replies) expect(headers.ratelimit).toContain('"ip-tokens-60s";a=99;');
  });

  it('tells the true wait in a rolling window', async () => {
    const clock = fakeClock();
    const { get } = await start({
      controllers: [limitedRoute({ limit: 10, window: '10s' })],
      options: { clock: clock.read },
    });
    for (; clock.now < 10_000; clock.now += 1000) expect((await get('/')).status).toBe(200);
    clock.now = 9500;
    expect(await get('/')).toMatchObject({
      status: 429,
      headers: { 'retry-after': '1', 'retry-after-ms': '500' },
    });
    clock.now = 10_100;
    expect((await get('/')).status).toBe(200);
  });

  it('holds a window that is longer than a timer can be', async () => {
    const clock = fakeClock(Date.UTC(2027, 0, 1));
    const { get } = await start({
      controllers: [limitedRoute({ limit: 1, window: '30d' })],
      options: { clock: clock.read },
    });
    expect((await get('/')).status).toBe(200);
    clock.now += 20;
    expect((await get('/')).body.retryAfterMs).toBe(30 * 86_400_000 - 20);
  });
});
