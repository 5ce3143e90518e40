import { Controller, Get, UseInterceptors } from '@nestjs/common';
import { RateLimit, type Reservation, Reserved, TokenCost } from 'nestjs-token-limiter';
import { LlmCost } from 'nestjs-token-limiter/llm';
import { expect, it } from 'vitest';
import { chat } from '../llm/support/chunks.js';
import { monthly, servePlan } from '../quotas/support.js';
import { again } from '../support/controllers.js';

it('prices a try that threw before the next asks for room, and emits each', async () => {
  let tries = 0;
  @Controller()
  class Chat {
    @Get()
    @UseInterceptors(again)
    @RateLimit('plan')
    @TokenCost({ estimate: 700, actual: (reply) => reply.used, actualOnError: async () => 300 })
    get() {
      if (tries++ === 0) throw new Error('Overloaded');
      return {};
    }
  }
  const { get, charges, used } = await servePlan(monthly(1000), { controllers: [Chat] });
  expect((await get('/')).status).toBe(200);
  await expect
    .poll(() => charges)
    .toMatchObject([
      { cost: { tokens: 300 }, estimated: false },
      { cost: { tokens: 700 }, estimated: true },
    ]);
  expect(await used()).toEqual([1000]);
});

it('calls no provider for a second try whose reservation was tracked by the first', async () => {
  const llm = new LlmCost({ request: () => chat(), refundErrors: true });
  let calls = 0;
  const ask = () => (calls++ === 0 ? Promise.reject({ status: 529 }) : Promise.resolve({}));
  @Controller()
  class Chat {
    @Get()
    @UseInterceptors(again)
    @RateLimit('plan')
    @TokenCost(llm)
    get(@Reserved() reservation: Reservation) {
      return llm.track(ask(), reservation, chat());
    }
  }
  const { get } = await servePlan(monthly(1000), { controllers: [Chat] });
  expect((await get('/')).status).toBe(500);
  expect(calls).toBe(1);
});
