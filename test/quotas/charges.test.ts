import {
  applyDecorators,
  Controller,
  Get,
  ParseIntPipe,
  Query,
  Sse,
  UseGuards,
  UseInterceptors,
} from '@nestjs/common';
import fc from 'fast-check';
import { RateLimit, type Reservation, Reserved, TokenCost } from 'nestjs-token-limiter';
import { concat, NEVER, of } from 'rxjs';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import { PLATFORMS } from '../support/app.js';
import { perMinute, routeWith } from '../support/controllers.js';
import { monthly, servePlan, startPlan } from './support.js';

/** Each charge as its tokens, with a `~` if it is estimated. */
const brief = (charges: any[]) =>
  charges.map(({ cost, estimated }) => `${estimated ? '~' : ''}${cost.tokens}`);
const sumOf = (charges: any[]) => charges.reduce((sum, { cost }) => sum + cost.tokens, 0);

const fail = () => {
  throw new Error('Broken');
};
const limited = (cost?: any) =>
  applyDecorators(RateLimit('plan'), ...(cost === undefined ? [] : [TokenCost(cost)]));
const metered = (more = {}) => limited({ estimate: 30, actual: (reply) => reply?.tokens, ...more });

@Controller()
class Endings {
  @Get('plain') @limited() plain() {}
  @Get('constant') @limited(7) constant() {}
  @Get('constant-throws') @limited(7) constantThrows() {
    fail();
  }
  @Get('estimate') @limited({ estimate: 30 }) estimate() {}
  @Get('lower') @metered() lower() {
    return { tokens: 10 };
  }
  @Get('higher') @metered() async higher() {
    return { tokens: 500 };
  }
  @Get('no-actual') @metered() noActual() {}
  @Get('late-actual') @metered({ actual: async () => 4 }) lateActual() {}
  @Get('broken-actual') @metered({ actual: fail }) brokenActual() {}
  @Get('throws') @metered() throws() {
    fail();
  }
  @Get('priced-error') @metered({ actualOnError: () => 2 }) pricedError() {
    fail();
  }
  @Get('refused') @limited(() => 101) refused() {}
  @Get('bad-cost') @limited(() => NaN) badCost() {}
  @Get('guarded') @metered() @UseGuards({ canActivate: () => false }) guarded() {}
  @Get('piped') @metered() piped(@Query('n', ParseIntPipe) _n: number) {}
  @Get('cached') @metered() @UseInterceptors({ intercept: () => of('hit') }) cached() {}
  @Sse('stream') @metered() stream() {
    return of({ data: 'a', tokens: 3 }, { data: 'b', tokens: 6 });
  }
  @Sse('endless') @metered() endless() {
    return concat(of({ data: 'a', tokens: 3 }), NEVER);
  }
  @Get('by-hand') @metered() async byHand(@Reserved() reservation: Reservation) {
    await reservation.extend(5);
    await reservation.settle(12);
    return { tokens: 99 };
  }
  @Get('cancelled') @metered() cancelled(@Reserved() reservation: Reservation) {
    return reservation.cancel();
  }
  @Get('forgotten') @limited(30) forgotten(@Reserved() _reservation: Reservation) {}
  @Get('hand-throws') @limited(30) handThrows(@Reserved() _reservation: Reservation) {
    fail();
  }
  @Get('settled-throws') @limited(30) async settledThrows(@Reserved() reservation: Reservation) {
    await reservation.settle(12);
    fail();
  }
}

describe.each(PLATFORMS)('through the guard on %s, each call is told once', (platform) => {
  /** Closing the app brings out whatever was still held back. */
  async function chargesOf(path: string, limit = {}) {
    const app = await servePlan(monthly(100, limit), { platform, controllers: [Endings] });
    const leaving = new AbortController();
    const response = await app.open('GET', `/${path}`, { signal: leaving.signal });
    if (path !== 'endless') await response.text();
    leaving.abort();
    await app.limiter.flush();
    const [used] = await app.used();
    await app.app.close();
    expect(sumOf(app.charges)).toBe(used);
    return brief(app.charges);
  }

  it.each([
    ['plain', ['1']],
    ['bad-cost', []],
    ['stream', ['6']],
    ['endless', ['~30']],
  ])('%s', async (path, expected) => {
    expect(await chargesOf(path)).toEqual(expected);
  });

  /** On Express, the model in test/money covers it. */
  const isUnmodelled = platform === 'fastify';

  it.runIf(isUnmodelled).each([
    ['constant', ['7']],
    ['constant-throws', ['7']],
    ['estimate', ['~30']],
    ['lower', ['10']],
    ['higher', ['500']],
    ['no-actual', ['~30']],
    ['late-actual', ['4']],
    ['broken-actual', ['~30']],
    ['throws', ['~30']],
    ['priced-error', ['2']],
    ['refused', []],
    ['guarded', []],
    ['piped', []],
    ['cached', []],
    ['by-hand', ['12']],
    ['cancelled', []],
    ['forgotten', ['~30']],
    ['hand-throws', ['~30']],
    ['settled-throws', ['12']],
  ])('%s', async (path, expected) => {
    expect(await chargesOf(path)).toEqual(expected);
  });

  it.runIf(isUnmodelled).each([
    ['constant', ['7']],
    ['constant-throws', []],
    ['lower', ['10']],
    ['throws', []],
    ['priced-error', []],
    ['hand-throws', []],
    ['settled-throws', ['12']],
  ])("%s, under count: 'successes'", async (path, expected) => {
    expect(await chargesOf(path, { count: 'successes' })).toEqual(expected);
  });
});

it('a charge has its request, its policies, and the units that no limit counts', async () => {
  const { get, charges } = await servePlan(monthly(100), {
    options: { always: perMinute(9) },
    controllers: [routeWith(limited({ tokens: 5, images: 2 }))],
  });
  await get('/');
  expect(charges).toEqual([
    {
      id: expect.any(String),
      time: new Date('2027-03-01T00:00Z'),
      kind: 'call',
      cost: { tokens: 5, images: 2 },
      estimated: false,
      policies: ['always', 'plan'],
      key: undefined,
      request: expect.objectContaining({ user: { id: 'ann' } }),
    },
  ]);
});

it('a call that only counts as a request is not told', async () => {
  const { limiter, charges } = await startPlan(monthly(9, { unit: 'requests' }));
  await limiter.consume('plan', 'ann');
  expect(charges).toEqual([]);
});

it('a refund is the negative of what was asked, with its bare key', async () => {
  const { limiter, charges } = await startPlan(monthly(9, { unit: 'credits' }));
  await limiter.refund('plan', 42, { cost: '2.5' });
  expect(charges).toMatchObject([
    {
      kind: 'refund',
      cost: { credits: -3 },
      estimated: false,
      policies: ['plan'],
      key: '42',
      request: undefined,
    },
  ]);
});

it('a dry run that would refuse still tells what the call cost', async () => {
  const { limiter, charges } = await startPlan(monthly(9, { dryRun: true }));
  await limiter.consume('plan', 'ann', { cost: 20 });
  await (await limiter.reserve('plan', 'ann', { cost: 20 })).settle(15);
  expect(brief(charges)).toEqual(['20', '15']);
});

describe('a reservation that nobody settles is told as estimated', () => {
  it('after an hour, and a later settle or cancel tells the difference', async () => {
    const { limiter, charges, used } = await startPlan(monthly(100));
    vi.useFakeTimers();
    onTestFinished(() => void vi.useRealTimers());
    const settled = await limiter.reserve('plan', 'ann', { cost: 30 });
    const cancelled = await limiter.reserve('plan', 'ann', { cost: 5 });
    await vi.advanceTimersByTimeAsync(3_599_999);
    expect(charges).toEqual([]);
    await vi.advanceTimersByTimeAsync(1);
    await settled.settle(10);
    await cancelled.cancel();
    expect(brief(charges).slice(0, 3)).toEqual(['~30', '~5', '-20']);
    expect([sumOf(charges)]).toEqual(await used());
  });

  it('when over 10,000 are open', async () => {
    const { limiter, charges } = await startPlan(monthly(Infinity));
    for (let cost = 1; cost <= 10_001; cost++) await limiter.reserve('plan', 'ann', { cost });
    expect(brief(charges)).toEqual(['~1']);
  });
});

it('in code, the sum is what usage says once nothing is open', async () => {
  const verbs = ['consume', 'reserve', 'extend', 'settle', 'cancel', 'record', 'refund'];
  const step = fc.tuple(fc.constantFrom(...verbs), fc.nat(40), fc.nat(3));
  const property = fc.asyncProperty(
    fc.array(step, { minLength: 20, maxLength: 40 }),
    async (steps) => {
      const { limiter, charges, used, module } = await startPlan([
        monthly(200),
        { key: 'user', concurrency: 3 },
      ]);
      const open: Reservation[] = [];
      for (const [verb, cost, id] of steps) {
        if (verb === 'consume') await limiter.tryConsume('plan', 'ann', { cost });
        if (verb === 'reserve' && (await limiter.peek('plan', 'ann', { cost })).allowed)
          open.push(await limiter.reserve('plan', 'ann', { cost }));
        if (verb === 'extend') await open[id]?.extend(cost);
        if (verb === 'settle') await open.splice(id, 1)[0]?.settle(cost);
        if (verb === 'cancel') await open.splice(id, 1)[0]?.cancel();
        if (verb === 'record') await limiter.recordUsage('plan', 'ann', { cost, id });
        if (verb === 'refund' && cost <= sumOf(charges))
          await limiter.refund('plan', 'ann', { cost, id });
      }
      const [total] = await used();
      await module.close();
      expect(sumOf(charges)).toBe(total);
    },
  );
  await fc.assert(property, { seed: 14, numRuns: 60 });
});
