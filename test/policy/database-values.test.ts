import { Binary, Decimal128, Double, Int32, Long, ObjectId, UUID } from 'bson';
import { Decimal } from 'decimal.js';
import { RateLimit, TokenCost } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { PLATFORMS, startApp, startService, statuses } from '../support/app.js';
import { leftIn, perMinute, routeWith } from '../support/controllers.js';

const HEX = '507f1f77bcf86cd799439011';
const GUID = '3b241101-e2bb-4255-8caf-4136c566a962';
const BIG = '9007199254740993';

/** Each id as a driver hands it over, made anew each time, and as text. */
const IDS: [string, () => any, string][] = [
  ['an ObjectId', () => new ObjectId(HEX), HEX],
  ['a UUID', () => new UUID(GUID), GUID],
  ['a Buffer', () => Buffer.from(HEX, 'hex'), HEX],
  ['part of a Uint8Array', () => new Uint8Array([9, 1, 2, 9]).subarray(1, 3), '0102'],
  ['a Binary', () => new Binary(Buffer.from(HEX, 'hex')), HEX],
  ['a Long', () => Long.fromString(BIG), BIG],
  ['a bigint', () => BigInt(BIG), BIG],
];

const policies = { plan: perMinute(5, { key: 'user' }) };

describe('an id', () => {
  it.each(IDS)('that is %s is the same key as its text', async (_name, id, text) => {
    const { limiter } = await startService({ policies });
    for (const caller of [id(), { user: { id: id() } }, { user: { _id: id() } }]) {
      await limiter.consume('plan', caller);
    }
    expect(await limiter.usage('plan', text)).toMatchObject([{ used: 3 }]);
  });

  it.each([
    [{ uid: 'u' }, 'u'],
    [{ _id: 'm', uid: 'u' }, 'm'],
    [{ userId: 0, _id: 'm' }, '0'],
    [{ id: '', sub: null, _id: 'm' }, 'm'],
    [{ id: new ObjectId(HEX), sub: 's' }, 's'],
    [{ id: new ObjectId(HEX), _id: 'm' }, HEX],
  ])('of the user %j is %j', async (user, key) => {
    const { limiter } = await startService({ policies });
    await limiter.consume('plan', { user });
    expect(await limiter.usage('plan', key)).toMatchObject([{ used: 1 }]);
  });

  describe.each(PLATFORMS)('on %s', (platform) => {
    it.each([
      ['user.id', 'user', (id) => ({ id })],
      ['user._id', 'user', (_id) => ({ _id })],
      ['a key function', ({ user }) => user._id, (_id) => ({ _id })],
    ])('limits each caller by an ObjectId in %s', async (_name, key, userOf) => {
      const { get } = await startApp({
        platform,
        options: { user: ({ query }) => userOf(new ObjectId(query.id)) },
        controllers: [routeWith(RateLimit(perMinute(1, { key })))],
      });
      const ids = [HEX, HEX, HEX.replace('5', '6')];
      expect(await statuses(3, (at) => get(`/?id=${ids[at]}`))).toEqual([200, 429, 200]);
    });

    it('cannot be imitated in JSON', async () => {
      const { post } = await startApp({
        platform,
        controllers: [routeWith(RateLimit(perMinute(9, { key: ({ body }) => body.id })))],
      });
      const ids = [{ toHexString: HEX }, { _bsontype: 'Long' }, Buffer.from('a'), [1]];
      expect(await statuses(4, (at) => post('/', { body: { id: ids[at] } }))).toEqual([
        400, 400, 400, 400,
      ]);
    });
  });
});

describe('an amount', () => {
  const SEVENS = [
    ['a Decimal', new Decimal('7.00')],
    ['a Decimal128', Decimal128.fromString('7.00')],
    ['a Long', Long.fromNumber(7)],
    ['a Double', new Double(7)],
    ['an Int32', new Int32(7)],
    ['a bigint', 7n],
    ['the text of a NUMERIC', '7.00'],
  ] as const;

  it.each(SEVENS)('may be %s, wherever one is taken in code', async (_name, seven) => {
    const { limiter } = await startService({
      policies: {
        wide: perMinute(100),
        sized: [
          perMinute(seven, { name: 'constant' }),
          perMinute(async () => seven, { name: 'asked' }),
          perMinute(1, { name: 'burst', algorithm: 'token-bucket', burst: seven }),
          { concurrency: () => seven },
        ],
      },
    });
    const sized = await limiter.usage('sized', { ip: '192.0.2.1', socket: {} });
    expect(sized.map(({ limit }) => limit)).toEqual([7, 7, 7, 7]);

    const used = async () => (await limiter.usage('wide', 'ann'))[0].used;
    await limiter.consume('wide', 'ann', { cost: seven });
    const reservation = await limiter.reserve('wide', 'ann', { cost: { tokens: seven } });
    await reservation.extend(seven);
    expect(await used()).toBe(21);
    await reservation.settle(seven);
    await limiter.recordUsage('wide', 'ann', { cost: seven });
    expect(await used()).toBe(21);
    await limiter.refund('wide', 'ann', { cost: { tokens: seven } });
    expect(await used()).toBe(14);
  });

  it.each(SEVENS)('may be %s in @TokenCost', async (_name, seven) => {
    for (const cost of [seven, () => seven, { estimate: async () => ({ tokens: seven }) }]) {
      const { get } = await startApp({
        controllers: [routeWith(RateLimit(perMinute(10, { name: 'n' })), TokenCost(cost))],
      });
      expect(leftIn(await get('/'))).toEqual({ n: 3 });
    }
  });

  it.each([Infinity, 'Infinity', ' infinity ', new Decimal(Infinity)])(
    'of %o is no limit',
    async (limit) => {
      const { factory } = await startService();
      expect(await factory.create('p', perMinute(limit)).peek('ann')).toMatchObject({
        limit: Infinity,
      });
    },
  );

  it("of '2.000' names both readings, and '0.000' has only one", async () => {
    const { factory } = await startService();
    const peek = (text: string) =>
      factory
        .create(
          'p',
          perMinute(() => text, { key: 'global' }),
        )
        .peek({});
    await expect(peek('2.000')).rejects.toThrow("ambiguous. Write '2000' or '2'");
    expect(await peek('0.000')).toMatchObject({ limit: 0 });
    expect(await peek('2000.000')).toMatchObject({ limit: 2000 });
  });

  it.each([null, new Decimal(NaN), new Decimal(-1), Decimal128.fromString('NaN'), new Date(5)])(
    'of %o is no limit and no cost',
    async (value: any) => {
      const { factory } = await startService();
      expect(() => factory.create('p', perMinute(value))).toThrow(/limit must be a whole number/);
      const limiter = factory.create('p', perMinute(9));
      await expect(limiter.consume('ann', { cost: value })).rejects.toThrow(/^cost .*must be/);
      await expect(limiter.recordUsage('ann', { cost: value })).rejects.toThrow(/^cost must be/);
      expect(await limiter.usage('ann')).toMatchObject([{ used: 0 }]);
    },
  );
});

describe.each(PLATFORMS)('a cost on %s', (platform) => {
  const start = (limit: object, cost: any) =>
    startApp({
      platform,
      options: { policies: { plan: perMinute(21, limit) } },
      controllers: [routeWith(RateLimit('plan'), TokenCost(cost))],
    });

  it('is not rounded up for an error of floating point', async () => {
    const { get } = await start({}, () => 0.07 * 100);
    expect(await statuses(4, () => get('/'))).toEqual([200, 200, 200, 429]);
  });

  it('may be a decimal string in actual, but not in an estimate', async () => {
    const { get, limiter } = await start(
      {},
      { estimate: ({ query }) => query.cost, actual: () => '2.50' },
    );
    expect((await get('/?cost=1.50')).status).toBe(400);
    expect((await get('/?cost=1.00')).status).toBe(200);
    await expect.poll(() => limiter.usage('plan', '127.0.0.1')).toMatchObject([{ used: 3 }]);
  });

  it.each(['usd', 'EUR', 'gbp', 'Dollars'])('in %s must not have a fraction', async (unit) => {
    const { get, logs, limiter } = await start({ unit }, ({ query }) => Number(query.cost));
    expect((await get('/?cost=0.002')).status).toBe(500);
    expect(logs.error).toEqual([expect.stringContaining('Count in micro-dollars')]);
    expect((await get('/?cost=2')).status).toBe(200);
    expect(await limiter.usage('plan', '127.0.0.1')).toMatchObject([{ used: 2 }]);
  });

  it.each([{}, { ouput: 1 }, { requests: 1 }])(
    'that has none of the units, as %j, is a 400 that is logged once a minute',
    async (sent) => {
      const { get, logs, limiter } = await start({ unit: 'output' }, () => sent);
      expect(await statuses(2, () => get('/'))).toEqual([400, 400]);
      expect(logs.error).toEqual([expect.stringMatching(/Limited\.get.*'output'/)]);
      expect(await limiter.usage('plan', '127.0.0.1')).toMatchObject([{ used: 0 }]);
    },
  );

  it('that has one of its units and lacks another is a logged 500', async () => {
    const limits = ['input', 'output'].map((unit) => perMinute(9, { unit }));
    const cost = TokenCost(() => ({ input: 1, ouput: 1 }));
    const controllers = [routeWith(RateLimit(limits), cost)];
    const { get, logs } = await startApp({ platform, controllers });
    expect((await get('/')).status).toBe(500);
    expect(logs.error).toEqual([expect.stringMatching(/Limited\.get.*'output'.*'ouput'/)]);
  });

  it('whose function trips over undefined is a 400, logged once a minute', async () => {
    let now = 0;
    const prices: any = undefined;
    const { get, logs } = await startApp({
      platform,
      options: { clock: () => now },
      controllers: [
        routeWith(
          RateLimit(perMinute(9)),
          TokenCost(() => prices.of('chat')),
        ),
      ],
    });
    expect(await statuses(2, () => get('/'))).toEqual([400, 400]);
    expect(logs.error).toEqual([expect.stringMatching(/Limited\.get.*reading 'of'/)]);
    now = 60_000;
    await get('/');
    expect(logs.error).toHaveLength(2);
  });
});

it('a fraction of a dollar is refused in every method, unless the limit is large', async () => {
  const { limiter } = await startService({
    policies: { small: perMinute(5, { unit: 'usd' }), large: perMinute(100_000, { unit: 'usd' }) },
  });
  const reservation = await limiter.reserve('small', 'ann');
  for (const call of [
    () => limiter.consume('small', 'ann', { cost: 0.002 }),
    () => limiter.recordUsage('small', 'ann', { cost: { usd: '0.002' } }),
    () => limiter.refund('small', 'ann', { cost: new Decimal('0.002') }),
    () => reservation.extend(0.002),
    () => reservation.settle(0.002),
  ]) {
    await expect(call()).rejects.toThrow('Count in micro-dollars');
  }
  expect(await limiter.usage('small', 'ann')).toMatchObject([{ used: 1 }]);
  expect(await limiter.consume('large', 'ann', { cost: 0.002 })).toMatchObject({
    remaining: 99_999,
  });
});
