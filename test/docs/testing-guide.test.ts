import { Controller, Get } from '@nestjs/common';
import { Test, type TestingModuleBuilder } from '@nestjs/testing';
import {
  RATE_LIMIT_OPTIONS,
  RateLimit,
  RateLimitGuard,
  RateLimitModule,
  Reservation,
  Reserved,
} from 'nestjs-token-limiter';
import { describe, expect, it, onTestFinished } from 'vitest';
import { recordingLogger, statuses } from '../support/app.js';

const options = { policies: { once: { limit: 1, window: '1h' } } };

@Controller()
class ChatController {
  @Get()
  @RateLimit('once')
  async chat(@Reserved() reservation: Reservation) {
    await reservation.settle(1);
  }
}

const withModule = () =>
  Test.createTestingModule({
    imports: [RateLimitModule.forRoot(options)],
    controllers: [ChatController],
  });

async function callTwice(builder: TestingModuleBuilder) {
  const module = await builder.compile();
  const { lines, logger } = recordingLogger();
  const app = module.createNestApplication({ logger, forceCloseConnections: true });
  onTestFinished(() => app.close());
  await app.listen(0, '127.0.0.1');
  const url = await app.getUrl();
  return { statuses: await statuses(2, () => fetch(url)), errors: lines.error };
}

describe('as docs/testing.md says,', () => {
  it('overriding the options turns the limits off, and a reservation still works', async () => {
    const builder = withModule()
      .overrideProvider(RATE_LIMIT_OPTIONS)
      .useValue({ ...options, enabled: false });
    expect(await callTwice(builder)).toEqual({ statuses: [200, 200], errors: [] });
  });

  it('the policies that decorators name must stay', async () => {
    const builder = withModule().overrideProvider(RATE_LIMIT_OPTIONS).useValue({ enabled: false });
    await expect(callTwice(builder)).rejects.toThrow("there is no policy 'once'");
  });

  it('overriding the guard leaves the limits on', async () => {
    const builder = withModule()
      .overrideGuard(RateLimitGuard)
      .useValue({ canActivate: () => true });
    expect(await callTwice(builder)).toEqual({ statuses: [200, 429], errors: [] });
  });

  it('a controller compiles without the module, and a request to it fails', async () => {
    const outcome = await callTwice(Test.createTestingModule({ controllers: [ChatController] }));
    expect(outcome.statuses).toEqual([500, 500]);
    expect(outcome.errors[0]).toContain('RateLimitModule.forRoot()');
  });
});
