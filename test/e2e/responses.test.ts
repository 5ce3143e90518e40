import { type ArgumentsHost, Catch } from '@nestjs/common';
import { APP_FILTER } from '@nestjs/core';
import { RateLimit, RateLimitException, TokenCost } from 'nestjs-token-limiter';
import { parseList } from 'structured-headers';
import { describe, expect, it } from 'vitest';
import { fakeClock, PLATFORMS, startApp } from '../support/app.js';
import { perMinute, routeWith } from '../support/controllers.js';

const members = (header: string) =>
  parseList(header).map(([name, parameters]) => [name, Object.fromEntries(parameters)]);
const limitHeaders = ({ headers }) =>
  Object.fromEntries(Object.entries(headers).filter(([name]) => /ratelimit|retry/.test(name)));

describe.each(PLATFORMS)('on %s', (platform) => {
  async function start(decorators, options = {}, more = {}) {
    const clock = fakeClock();
    const controllers = [routeWith(...decorators)];
    return {
      clock,
      ...(await startApp({
        platform,
        controllers,
        options: { clock: clock.read, ...options },
        ...more,
      })),
    };
  }
  const byQuery = TokenCost(({ query }) => query.cost);

  it('sends the standard headers, and a 429 that says what to do', async () => {
    const { get, clock } = await start([RateLimit(perMinute(2, { name: 'name' }))]);
    expect(limitHeaders(await get('/'))).toEqual({
      'ratelimit-policy': '"name";q=2;w=60',
      ratelimit: '"name";a=1;w=60;r=1;t=60',
    });
    clock.now = 20_000;
    await get('/');
    clock.now = 30_500;
    const refused = await get('/');
    expect(limitHeaders(refused)).toEqual({
      'ratelimit-policy': '"name";q=2;w=60',
      ratelimit: '"name";a=0;w=30;r=0;t=30',
      'retry-after': '30',
      'retry-after-ms': '29500',
    });
    expect([refused.status, refused.body]).toEqual([
      429,
      {
        statusCode: 429,
        error: 'Too Many Requests',
        message: 'Rate limit exceeded. Try again in 30 s.',
        code: 'RATE_LIMITED',
        violated: ['name'],
        retryAfterMs: 29_500,
      },
    ]);
  });

  it('tells each caller the quota of their own plan', async () => {
    const { get } = await start([
      RateLimit(perMinute(({ query }) => query.quota, { name: 'plan' })),
    ]);
    for (const quota of [5, 50]) {
      expect((await get(`/?quota=${quota}`)).headers['ratelimit-policy']).toBe(
        `"plan";q=${quota};w=60`,
      );
    }
  });

  it('writes one well-formed member for each limit, whatever its name or size', async () => {
    const odd = 'a"b\\c\r\nSet-Cookie: {x}\0 日本 100% \ud800';
    const { get } = await start([
      RateLimit(
        { limit: 10 ** 15 - 1, window: '250ms', name: odd },
        { concurrency: 2, name: '__proto__' },
      ),
      TokenCost(1),
    ]);
    const { headers } = await get('/');
    const encoded = 'a"b\\c%0D%0ASet-Cookie: {x}%00 %E6%97%A5%E6%9C%AC 100%25 %EF%BF%BD';
    expect(members(headers['ratelimit-policy'])).toEqual([
      [encoded, { q: 10 ** 15 - 1, w: 1, 'ntl-unit': 'tokens' }],
      ['__proto__', { q: 2, qu: 'concurrent-requests' }],
    ]);
    expect(members(headers.ratelimit)[0]).toEqual([
      encoded,
      { a: 10 ** 15 - 2, w: 1, r: 10 ** 15 - 2, t: 1 },
    ]);
    expect(headers).not.toHaveProperty('set-cookie');
  });

  it('sends the legacy and OpenAI styles for the tightest limits', async () => {
    const limits = [
      perMinute(10, { unit: 'requests' }),
      { limit: 100, window: '6m' },
      { limit: 1000, window: '25h' },
    ];
    const { get, clock } = await start([RateLimit(limits), byQuery], { headers: 'legacy, OpenAI' });
    expect(limitHeaders(await get('/?cost=60'))).toEqual({
      'x-ratelimit-limit': '100',
      'x-ratelimit-remaining': '40',
      'x-ratelimit-reset': '360',
      'x-ratelimit-limit-requests': '10',
      'x-ratelimit-remaining-requests': '9',
      'x-ratelimit-reset-requests': '1m0s',
      'x-ratelimit-limit-tokens': '100',
      'x-ratelimit-remaining-tokens': '40',
      'x-ratelimit-reset-tokens': '6m0s',
    });
    clock.now = 100_000;
    await get('/?cost=30');
    clock.now = 359_750;
    expect((await get('/?cost=50')).headers).toMatchObject({
      'x-ratelimit-reset': '1',
      'x-ratelimit-reset-tokens': '250ms',
      'x-ratelimit-reset-requests': '0s',
    });
    expect((await get('/?cost=101')).headers).toMatchObject({
      'x-ratelimit-reset': '101',
      'x-ratelimit-reset-tokens': '1m41s',
    });
  });

  it.each([
    [60_000, undefined],
    [60_001, 'false'],
  ])(
    'with headers off and a wait of %i ms, says only how to retry',
    async (waitMs, shouldRetry) => {
      const { get } = await start([RateLimit({ limit: 1, window: `${waitMs}ms` })], {
        headers: false,
      });
      expect(limitHeaders(await get('/'))).toEqual({});
      expect(limitHeaders(await get('/'))).toEqual({
        'retry-after': String(Math.ceil(waitMs / 1000)),
        'retry-after-ms': String(waitMs),
        'x-should-retry': shouldRetry,
      });
    },
  );

  it('lets the app’s filter answer, with the guard’s headers still on', async () => {
    @Catch(RateLimitException)
    class Polite {
      catch({ decision }: RateLimitException, host: ArgumentsHost) {
        host.switchToHttp().getResponse().status(503).send({ wait: decision.retryAfterMs });
      }
    }
    const { get } = await start(
      [RateLimit(perMinute(1))],
      {},
      { providers: [{ provide: APP_FILTER, useClass: Polite }] },
    );
    await get('/');
    expect(await get('/')).toMatchObject({
      status: 503,
      body: { wait: 60_000 },
      headers: { 'retry-after': '60' },
    });
  });
});
