import { EventEmitter, once } from 'node:events';
import { Controller, Get, Sse, UseInterceptors } from '@nestjs/common';
import { RateLimit, TokenCost, WaitForBudget } from 'nestjs-token-limiter';
import { LlmCost } from 'nestjs-token-limiter/llm';
import { interval, map, of, throwError } from 'rxjs';
import { describe, expect, it } from 'vitest';
import { chat, piece } from '../llm/support/chunks.js';
import { monthly, servePlan, startPlan } from '../quotas/support.js';
import { again } from '../support/controllers.js';

const reply = { usage: { prompt_tokens: 10, completion_tokens: 30 } };

it('gives back the estimate on always when a client leaves the line', async () => {
  const events = new EventEmitter();
  @Controller()
  class Chat {
    @Get()
    @RateLimit('provider')
    @TokenCost({ estimate: 600, actual: () => 40 })
    @WaitForBudget({ maxWait: '1h', tenant: () => void setImmediate(() => events.emit('waiting')) })
    get() {}
  }
  const provider = { key: 'global', limit: 1000, window: '1m' } as const;
  const { get, limiter, used, charges } = await servePlan(undefined, {
    controllers: [Chat],
    options: {
      always: 'plan',
      policies: { provider, plan: [monthly(10_000), { key: 'user', concurrency: 1 }] },
    },
  });
  await limiter.consume('provider', { cost: 1000 });
  const leaving = new AbortController();
  const left = get('/', { signal: leaving.signal }).catch(() => {});
  await once(events, 'waiting');
  leaving.abort();
  await left;
  await expect.poll(async () => (await used())[1]).toBe(0);
  expect(await used()).toEqual([0, 0]);
  expect(charges.map(({ policies }) => policies)).toEqual([['provider']]);
});

describe('an LlmCost', () => {
  it('ends its call with the response where no limit takes a cost', async () => {
    @Controller()
    class Chat {
      @Get()
      @RateLimit('plan')
      @TokenCost(new LlmCost({ request: () => chat() }))
      get() {
        return reply;
      }
    }
    const plan = () => monthly(2, { unit: 'requests', alertAt: [0.5] });
    const { get, events } = await servePlan(plan, { controllers: [Chat] });
    await get('/');
    await expect.poll(() => events).toMatchObject([{ type: 'alert' }]);
  });

  it('runs no second try for an interceptor, which nothing would pay for', async () => {
    let tries = 0;
    @Controller()
    class Chat {
      @Get()
      @UseInterceptors(again)
      @RateLimit('plan')
      @TokenCost(new LlmCost({ request: () => chat(), refundErrors: true }))
      get() {
        return tries++ === 0 ? throwError(() => ({ status: 529 })) : of(reply);
      }
    }
    const { get, logs } = await servePlan(monthly(1000), { controllers: [Chat] });
    expect((await get('/')).status).toBe(500);
    expect(tries).toBe(1);
    expect(logs.error).toEqual([expect.stringContaining('pays for one try only')]);
  });

  it("charges a stream that it cuts, also under count: 'successes'", async () => {
    @Controller()
    class Chat {
      @Sse()
      @RateLimit('plan')
      @TokenCost(new LlmCost({ request: () => chat() }))
      get() {
        return interval(1).pipe(map(() => ({ data: piece() })));
      }
    }
    const plan = monthly(200, { count: 'successes' });
    const { get, used, limiter } = await servePlan(plan, { controllers: [Chat] });
    const served = (await get('/')).body.match(/word/g).length;
    await limiter.flush();
    expect(served).toBeGreaterThan(100);
    expect((await used())[0]).toBeGreaterThanOrEqual(served);
  });
});

it.each([
  ['its policy function gives no limit', () => []],
  ['its only limit is skipped', monthly(100, { skip: () => true })],
])('an id takes effect once where %s', async (_, plan) => {
  const { limiter, charges } = await startPlan(plan);
  const record = () =>
    limiter.recordUsage('plan', { user: { id: 'ann' } }, { cost: { tokens: 5 }, id: 'job' });
  expect([await record(), await record()]).toEqual([true, false]);
  expect(charges).toHaveLength(1);
});

it('a dry run turns nobody away for a function of @WaitForBudget that fails', async () => {
  @Controller()
  class Chat {
    @Get()
    @RateLimit('plan')
    @WaitForBudget({ maxWait: '1s', tenant: ({ user }) => user.org.id })
    get() {}
  }
  const { get } = await servePlan(monthly(5), { controllers: [Chat], options: { dryRun: true } });
  expect((await get('/')).status).toBe(200);
});
