import { RateLimit, RateLimitModule, TokenCost, type WindowLimit } from 'nestjs-token-limiter';
import { realMeter } from '../meter.js';
import { budgetOf, type Guarding, isKeyedByPayload, type Serving, windowsOf } from './app.js';
import { guarding as bare } from './none.js';

export async function guarding(setup: Serving): Promise<Guarding> {
  const { scenario } = setup;
  const { limit, windowMs } = budgetOf(setup);
  const isSettled = scenario === 'reserve-settle';
  const limits = windowsOf(setup).map((times): WindowLimit => ({
    // As many settled requests fit as plain ones, with room for the estimates in flight.
    limit: isSettled ? limit * 1000 + 500 : limit,
    window: `${windowMs * times}ms`,
    ...(scenario === 'late-limit' && { key: 'user' }),
    ...(isKeyedByPayload(setup) && { key: ({ body }) => body.caller }),
  }));
  const decorators = [
    ...bare(setup).decorators,
    scenario === 'function-policy'
      ? RateLimit(({ headers }) => (headers['x-plan'] ? [] : limits))
      : RateLimit(...limits),
  ];
  if (isSettled) decorators.push(TokenCost({ estimate: 1001, actual: () => 1000 }));
  const meter = scenario === 'meter' ? await realMeter() : undefined;
  return { imports: [RateLimitModule.forRoot({ meter })], decorators };
}
