import { type CanActivate, HttpException, UseGuards } from '@nestjs/common';
import { budgetOf, type Guarding, type Serving } from './app.js';

/** The least that sends our default headers: a guard with one counter for each address. */
export function guarding(setup: Serving): Guarding {
  const { limit } = budgetOf(setup);
  const counters = new Map<string, { used: number }>();
  const policy = `"ip-tokens-60s";q=${limit};w=60`;
  const guard: CanActivate = {
    canActivate(context) {
      const [{ ip }, reply] = context.getArgs();
      let counter = counters.get(ip);
      if (!counter) counters.set(ip, (counter = { used: 0 }));
      const left = limit - ++counter.used;
      if (left < 0) throw new HttpException('Too Many Requests', 429);
      reply.header('ratelimit-policy', policy);
      reply.header('ratelimit', `"ip-tokens-60s";a=${left};w=60;r=${left};t=60`);
      return true;
    },
  };
  return { decorators: [UseGuards(guard)] };
}
