import { Controller, Get } from '@nestjs/common';
import { APP_GUARD } from '@nestjs/core';
import { SkipThrottle, Throttle, ThrottlerGuard, ThrottlerModule } from '@nestjs/throttler';
import { RateLimit, type RateLimitOptions, SkipRateLimit } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { startApp } from '../support/app.js';

@Controller()
class Before {
  @Get('a') a() {}
  @Get('b') b() {}
  @Get('tight') @Throttle({ default: { limit: 1, ttl: 3_600_000 } }) tight() {}
  @Get('free') @SkipThrottle() free() {}
}

@Controller()
class After {
  @Get('a') a() {}
  @Get('b') b() {}
  @Get('tight') @RateLimit({ limit: 1, window: '1h' }) tight() {}
  @Get('free') @SkipRateLimit() free() {}
}

const PATHS = ['/a', '/b', '/tight', '/free'].flatMap((path) => [path, path, path]);

const startBefore = (options?: RateLimitOptions) =>
  startApp({
    options,
    imports: [ThrottlerModule.forRoot([{ ttl: 3_600_000, limit: 2 }])],
    providers: [{ provide: APP_GUARD, useClass: ThrottlerGuard }],
    controllers: [Before],
  });

async function answersOf({ get }: Awaited<ReturnType<typeof startApp>>) {
  const answers = [];
  for (const path of PATHS) {
    const { status, headers } = await get(path);
    // The throttler leaves these headers off its refusals.
    const quota = status === 200 && [
      headers['x-ratelimit-limit'],
      headers['x-ratelimit-remaining'],
    ];
    answers.push({ path, status, quota, hasWait: 'retry-after' in headers });
  }
  return answers;
}

describe('by docs/migrating-from-throttler.md,', () => {
  const limit = { limit: 2, window: '1h' };

  it('an app that has moved answers as it did', async () => {
    const before = await answersOf(await startBefore());
    const options: RateLimitOptions = { default: limit, headers: 'legacy' };
    expect(await answersOf(await startApp({ options, controllers: [After] }))).toEqual(before);
    expect(before.filter(({ status }) => status === 429)).toHaveLength(4);
  });

  it('a dry run beside the throttler reports refusals and changes no answer', async () => {
    const both = await startBefore({ default: limit, headers: 'legacy', dryRun: true });
    const events: unknown[] = [];
    both.limiter.events$.subscribe((event) => events.push(event));
    expect(await answersOf(both)).toEqual(await answersOf(await startBefore()));
    expect(events[0]).toMatchObject({ type: 'refused', policy: 'Before.a', dryRun: true });
  });
});
