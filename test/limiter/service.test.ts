import { RateLimitException } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { fakeClock, startService } from '../support/app.js';
import { perMinute } from '../support/controllers.js';
import { ALGORITHMS } from '../support/model.js';

async function start(policy, options = {}) {
  const clock = fakeClock();
  return {
    clock,
    ...(await startService({ policies: { p: policy }, clock: clock.read, ...options })),
  };
}

const remainders = ({ limits }) => limits.map(({ remaining }) => remaining);

describe('a decision', () => {
  const policy = [{ limit: 2, window: '1s', unit: 'requests' }, perMinute(100)];

  it('speaks for the limit with the least share left', async () => {
    const { limiter } = await start(policy);
    expect(await limiter.tryConsume('p', 'alice', { cost: 60 })).toStrictEqual({
      allowed: true,
      retryAfterMs: 0,
      limit: 100,
      remaining: 40,
      resetMs: 60_000,
      degraded: false,
      limits: [
        {
          name: 'p-ip-requests-1s',
          unit: 'requests',
          windowMs: 1000,
          allowed: true,
          limit: 2,
          remaining: 1,
          resetMs: 1000,
        },
        {
          name: 'p-ip-tokens-60s',
          unit: 'tokens',
          windowMs: 60_000,
          allowed: true,
          limit: 100,
          remaining: 40,
          resetMs: 60_000,
        },
      ],
    });
  });

  it('speaks for the refusal with the longest wait, and charges none of the limits', async () => {
    const { limiter, clock } = await start(policy);
    await limiter.consume('p', 'alice', { cost: 60 });
    clock.now = 100;
    expect(remainders(await limiter.tryConsume('p', 'alice', { cost: 50 }))).toEqual([1, 40]);
    await limiter.consume('p', 'alice');
    expect(await limiter.tryConsume('p', 'alice', { cost: 50 })).toMatchObject({
      allowed: false,
      code: 'RATE_LIMITED',
      retryAfterMs: 59_900,
      limit: 100,
      remaining: 39,
    });
    expect(await limiter.tryConsume('p', 'alice')).toMatchObject({ retryAfterMs: 900, limit: 2 });
    expect(await limiter.tryConsume('p', 'alice', { cost: 101 })).toMatchObject({
      code: 'COST_EXCEEDS_LIMIT',
      retryAfterMs: Infinity,
    });
  });

  it('admits everything under an empty list', async () => {
    const { limiter } = await start([]);
    expect(await limiter.consume('p', 'alice')).toMatchObject({
      allowed: true,
      remaining: Infinity,
      limits: [],
    });
  });

  it('is carried by the exception that consume and reserve throw', async () => {
    const { limiter } = await start(perMinute(1));
    await limiter.consume('p', 'alice');
    for (const call of [limiter.consume('p', 'alice'), limiter.reserve('p', 'alice')]) {
      const error = await call.catch((thrown) => thrown);
      expect(error).toBeInstanceOf(RateLimitException);
      expect([error.getStatus(), error.decision.retryAfterMs]).toEqual([429, 60_000]);
    }
    expect(new Error('after').stack).toContain('service.test');
  });
});

describe('a cost', () => {
  const units = [
    perMinute(10, { unit: 'requests' }),
    perMinute(100, { unit: 'input' }),
    perMinute(100, { unit: 'output' }),
  ];

  it('is charged by unit, rounded up, and may be a numeric string', async () => {
    const { limiter } = await start(units);
    const cost = { input: 9.1, output: '40', requests: 7, unused: 3 };
    expect(remainders(await limiter.consume('p', 'alice', { cost }))).toEqual([9, 90, 60]);
  });

  it.each([
    [{ cost: 5 }, /record with the units 'input' and 'output'/],
    [{}, /record with the units/],
    [{ cost: { input: 1 } }, /unit 'output' must be a finite number/],
    [{ cost: { input: 1, output: -1 } }, /-1/],
    [{ cost: null }, /null/],
    [{ points: 1 }, /unknown field 'points'/],
    [5, /options must be an object/],
    [{ cost: { input: 1, output: 1 }, maxWait: 100 }, /maxWait is 100, with no unit/],
    [{ signal: 'stop' }, /AbortSignal/],
  ])('rejects the options %j and changes nothing', async (options, message) => {
    const { limiter } = await start(units);
    await expect(limiter.consume('p', 'alice', options)).rejects.toThrow(message);
    expect(remainders(await limiter.peek('p', 'alice'))).toEqual([10, 100, 100]);
  });

  it('is checked even where no limit takes it', async () => {
    const { limiter } = await start(perMinute(1, { unit: 'requests' }));
    await expect(limiter.consume('p', 'alice', { cost: -1 })).rejects.toThrow(/cost/);
  });

  it('is only asked about by peek, which tells what is left before it', async () => {
    const { limiter } = await start(perMinute(100, { blockFor: '1h' }));
    await limiter.consume('p', 'alice', { cost: 30 });
    expect(await limiter.peek('p', 'alice', { cost: 71 })).toMatchObject({
      allowed: false,
      remaining: 70,
      retryAfterMs: 60_000,
    });
    expect(await limiter.peek('p', 'alice', { cost: 70 })).toMatchObject({
      allowed: true,
      remaining: 70,
    });
  });
});

describe('a caller', () => {
  it('is one key as 42, "42", user.id, user.sub or user.userId', async () => {
    const { limiter } = await start(perMinute(10, { key: 'user' }));
    for (const caller of [
      42,
      '42',
      { user: { id: 42 } },
      { user: { sub: '42' } },
      { user: { userId: 42n } },
    ])
      await limiter.consume('p', caller);
    expect((await limiter.peek('p', 42)).remaining).toBe(5);
  });

  it('is an address as the guard would key it', async () => {
    const { limiter } = await start(perMinute(10));
    for (const caller of ['2001:db8::1', '[2001:DB8::2]:443', { ip: '2001:db8::3' }])
      await limiter.consume('p', caller);
    expect((await limiter.peek('p', '2001:db8::/56')).remaining).toBe(7);
    expect((await limiter.peek('p', 'org:1')).remaining).toBe(10);
  });

  it('is left out for a global policy', async () => {
    const { limiter } = await start(perMinute(10, { key: 'global' }));
    await limiter.consume('p');
    await limiter.consume('p', undefined, { cost: 2 });
    await limiter.consume('p', { cost: 3 });
    expect((await limiter.consume('p', 'anybody')).remaining).toBe(3);
  });

  it.each([
    [perMinute(1), undefined, /needs a caller/],
    [perMinute(1), '', /needs a caller/],
    [perMinute(1), null, /needs a caller/],
    [perMinute(1), NaN, /caller must be/],
    [perMinute(1), ['a'], /caller must be/],
    [() => perMinute(1), 'alice', /needs a request.*it is a function/],
    [perMinute(() => 1), 'alice', /needs a request.*a limit is a function/],
    [[perMinute(1), perMinute(1, { key: 'user' })], 'alice', /needs a request.*keys differ/],
    [
      perMinute(1, { key: 'user' }),
      { user: { email: 'a' } },
      /user\.id, user\.sub or user\.userId/,
    ],
    [perMinute(1, { key: 'user' }), { id: 7 }, /neither its key nor an address/],
    [perMinute(1), { user: { id: 7 } }, /neither its key nor an address/],
    [() => undefined, { user: {} }, /result of the policy function must be a limit/],
    [perMinute(() => 'lots', { key: 'global' }), { user: {} }, /result of the limit function/],
    [
      () => [perMinute(1, { key: 'global' }), perMinute(2, { key: 'global' })],
      { user: {} },
      /two limits are named/,
    ],
  ])('is refused with a reason (%#)', async (policy, caller, message) => {
    const { limiter } = await start(policy);
    await expect(limiter.tryConsume('p', caller)).rejects.toThrow(message);
  });

  it('is asked about by skip, but is reset whether or not it is skipped', async () => {
    const { limiter } = await start(
      perMinute(1, { key: 'user', skip: async ({ user }) => user.isAdmin }),
      { skip: ({ user }) => user.isRobot },
    );
    await limiter.consume('p', 'alice');
    expect((await limiter.consume('p', { user: { id: 'alice', isRobot: true } })).limits).toEqual(
      [],
    );
    expect((await limiter.consume('p', { user: { id: 'alice', isAdmin: true } })).limits).toEqual(
      [],
    );
    await limiter.reset('p', { user: { id: 'alice', isAdmin: true, isRobot: true } });
    expect((await limiter.peek('p', 'alice')).remaining).toBe(1);
  });

  it('gets an unknown policy as a rejection that lists the known ones', async () => {
    const { limiter } = await start(perMinute(1));
    await expect(limiter.peek('q', 'alice')).rejects.toThrow(
      /no policy 'q'. The policies option has 'p'/,
    );
  });
});

describe.each(ALGORITHMS)('a %s budget', (algorithm) => {
  it('keeps its use when the amount changes', async () => {
    const plan = perMinute(5, { key: 'user', algorithm });
    const { limiter } = await start(async () => plan);
    const alice = { user: { id: 'alice' } };
    await limiter.consume('p', alice, { cost: 5 });
    plan.limit = 20;
    expect((await limiter.peek('p', alice)).remaining).toBe(15);
    plan.limit = 2;
    expect(await limiter.peek('p', alice, { cost: 0 })).toMatchObject({
      allowed: false,
      remaining: 0,
    });
  });

  it('belongs to the name that the factory is given', async () => {
    const { factory, limiter } = await start(perMinute(5, { algorithm }));
    await factory.create('p', perMinute(5, { algorithm })).consume('alice', { cost: 2 });
    await factory.create('other', perMinute(5, { algorithm })).consume('alice');
    expect((await limiter.peek('p', 'alice')).remaining).toBe(3);
  });

  it('is locked by a refusal for blockFor, which later refusals do not extend', async () => {
    const { limiter, clock } = await start(perMinute(1, { algorithm, blockFor: '15m' }));
    expect((await limiter.tryConsume('p', 'alice', { cost: 2 })).retryAfterMs).toBe(Infinity);
    await limiter.consume('p', 'alice');
    expect(await limiter.tryConsume('p', 'alice')).toMatchObject({
      retryAfterMs: 900_000,
      resetMs: 900_000,
    });
    clock.now = 30_000;
    expect((await limiter.tryConsume('p', 'alice')).retryAfterMs).toBe(870_000);
    clock.now = 899_999;
    expect(await limiter.tryConsume('p', 'alice')).toMatchObject({ retryAfterMs: 1, remaining: 0 });
    clock.now++;
    expect((await limiter.tryConsume('p', 'alice')).allowed).toBe(true);
  });

  it('is locked until the request would fit, if that is later than blockFor', async () => {
    const { limiter, clock } = await start(perMinute(10, { algorithm, blockFor: '1s' }));
    await limiter.consume('p', 'alice', { cost: 5 });
    const { retryAfterMs } = await limiter.tryConsume('p', 'alice', { cost: 10 });
    expect(retryAfterMs).toBeGreaterThanOrEqual(30_000);
    clock.now = 2000;
    expect((await limiter.tryConsume('p', 'alice')).retryAfterMs).toBe(retryAfterMs - 2000);
  });
});

describe('reset and block', () => {
  const policy = [
    perMinute(5, { name: 'a' }),
    perMinute(5, { name: 'b' }),
    perMinute(5, { name: 'all', key: 'global' }),
  ];

  it('act on the limits that only names, and leave global ones alone', async () => {
    const { limiter } = await start(policy);
    await limiter.consume('p', 'alice');
    await limiter.reset('p', 'alice', { only: ['b'] });
    expect(remainders(await limiter.peek('p', 'alice'))).toEqual([4, 5, 4]);
    await limiter.block('p', 'alice', '1h');
    expect(remainders(await limiter.peek('p', 'alice'))).toEqual([0, 0, 4]);
    await limiter.reset('p', { ip: '192.0.2.1' });
    await limiter.reset('p', 'alice');
    expect(remainders(await limiter.peek('p', 'alice'))).toEqual([5, 5, 4]);
    await limiter.reset('p', undefined, { only: ['all'] });
    expect(remainders(await limiter.peek('p', 'alice'))).toEqual([5, 5, 5]);
  });

  it('never shorten a block', async () => {
    const { limiter } = await start(policy);
    await limiter.block('p', 'alice', '1h');
    await limiter.block('p', 'alice', '1m');
    expect((await limiter.tryConsume('p', 'alice')).retryAfterMs).toBe(3_600_000);
  });

  it('reject a name that the policy lacks, and a duration with no unit', async () => {
    const { limiter } = await start(policy);
    await expect(limiter.reset('p', 'alice', { only: ['c'] })).rejects.toThrow(
      /no limit 'c'. It has 'a', 'b', 'all'/,
    );
    await expect(limiter.block('p', 'alice', 60)).rejects.toThrow(/no unit/);
    expect((await limiter.peek('p', 'alice')).allowed).toBe(true);
  });
});
