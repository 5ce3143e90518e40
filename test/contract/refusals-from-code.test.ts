import { type ArgumentsHost, Catch, Controller, Get, UseFilters } from '@nestjs/common';
import { LimiterService, RateLimitException } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { PLATFORMS, startApp } from '../support/app.js';
import { perMinute } from '../support/controllers.js';

@Catch(RateLimitException)
class OwnFilter {
  catch({ decision }: RateLimitException, host: ArgumentsHost) {
    host.switchToHttp().getResponse().status(429).send({ wait: decision.retryAfterMs });
  }
}

@Controller()
class Exports {
  constructor(private readonly limiter: LimiterService) {}

  @Get('by-hand')
  async byHand() {
    throw new RateLimitException(await this.limiter.tryConsume('p', 'alice'));
  }

  @Get('too-big')
  tooBig() {
    return this.limiter.consume('p', 'alice', { cost: 6 });
  }

  @Get('filtered')
  @UseFilters(OwnFilter)
  filtered() {
    return this.limiter.consume('p', 'alice');
  }
}

describe.each(PLATFORMS)('on %s, a refusal inside a handler', (platform) => {
  async function refusalAt(path: string) {
    const options = { policies: { p: perMinute(5, { name: 'rows' }) }, clock: () => 0 };
    const { get, limiter } = await startApp({ platform, options, controllers: [Exports] });
    await limiter.consume('p', 'alice', { cost: 5 });
    const { status, body, headers } = await get(path);
    const retry = Object.entries(headers).filter(([name]) => name.includes('retry'));
    return { status, body, retry: Object.fromEntries(retry) };
  }

  it('can be made from a decision', async () => {
    expect(await refusalAt('/by-hand')).toEqual({
      status: 429,
      body: expect.objectContaining({ code: 'RATE_LIMITED', violated: ['rows'] }),
      retry: { 'retry-after': '60', 'retry-after-ms': '60000' },
    });
  });

  it('gives no wait when waiting cannot help', async () => {
    expect(await refusalAt('/too-big')).toEqual({
      status: 429,
      body: expect.objectContaining({ code: 'COST_EXCEEDS_LIMIT', retryAfterMs: null }),
      retry: { 'x-should-retry': 'false' },
    });
  });

  it('is left wholly to a filter of the app that takes it', async () => {
    expect(await refusalAt('/filtered')).toEqual({
      status: 429,
      body: { wait: 60_000 },
      retry: {},
    });
  });
});
