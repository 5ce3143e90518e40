import { type CanActivate, Inject, UnauthorizedException, UseGuards } from '@nestjs/common';
import {
  Args,
  Context,
  Field,
  GqlExecutionContext,
  Int,
  Mutation,
  ObjectType,
  Parent,
  Query,
  ResolveField,
  Resolver,
  TypeMetadataStorage,
} from '@nestjs/graphql';
import {
  LimiterService,
  RateLimit,
  type Reservation,
  Reserved,
  SkipRateLimit,
  TokenCost,
} from 'nestjs-token-limiter';
import { describe, expect, it, onTestFinished } from 'vitest';
import { fakeClock } from '../support/app.js';
import { PATIENTLY } from './support/gate.js';
import { codesOf, DRIVERS, startGraphql } from './support/graphql.js';

const perMinute = (limit: number, more = {}) => ({ limit, window: '1m', ...more }) as const;
const REFUSED = 'RATE_LIMITED';

const typeDefs = `
  type Book { id: Int, summary: Int }
  type Query { books: [Book], one: Int, two: Int, free: Int }
  type Mutation { write: Int }
`;
const BOOKS = [{ id: 1 }, { id: 2 }, { id: 3 }];

describe.each(DRIVERS)('on %s', (driver) => {
  const start = (providers: any[], options = {}, graphql = {}) =>
    startGraphql(driver, {
      providers,
      options: { clock: fakeClock().read, ...options },
      graphql: { typeDefs, ...graphql },
    });

  it('runs three of ten aliases at a limit of three', async () => {
    let runs = 0;
    @Resolver()
    class Root {
      @Query('one')
      @RateLimit(perMinute(3))
      one() {
        return ++runs;
      }
    }
    const { post } = await start([Root]);
    const aliases = Array.from({ length: 10 }, (_, index) => `a${index}: one`).join(' ');
    const { status, body } = await post('/graphql', { body: { query: `{ ${aliases} }` } });
    expect([status, runs, body.errors.length]).toEqual([200, 3, 7]);
    expect(body.errors[0]).toMatchObject({
      message: 'Rate limit exceeded. Try again in 60 s.',
      path: ['a3'],
      extensions: { code: REFUSED, retryAfterMs: 60_000, violated: ['ip-tokens-60s'] },
    });
  });

  it('counts default for each root resolver, and leaves fields alone', async () => {
    @Resolver('Book')
    class Books {
      @Query('books') books() {
        return BOOKS;
      }
      @Mutation('write') write() {
        return 1;
      }
      @Query('one') @RateLimit(perMinute(2)) one() {
        return 1;
      }
      @ResolveField('summary') summary() {
        return 1;
      }
    }
    const { query } = await start(
      [Books],
      { default: perMinute(1) },
      { fieldResolverEnhancers: ['guards'] },
    );
    expect(codesOf(await query('{ books { summary } one again: one }'))).toEqual([]);
    expect(codesOf(await query('{ books { summary } }'))).toEqual([REFUSED]);
    expect(codesOf(await query('mutation { write again: write }'))).toEqual([REFUSED]);
  });

  it('charges always for each root field, on top of its own limit', async () => {
    @Resolver()
    class Root {
      @Query('one') @RateLimit(perMinute(10)) one() {
        return 1;
      }
      @Query('two') two() {
        return 2;
      }
      @Query('free') @SkipRateLimit() free() {
        return 0;
      }
    }
    const { query } = await start([Root], { always: perMinute(2) });
    expect(codesOf(await query('{ one two free __typename }'))).toEqual([]);
    const result = await query('{ one two free }');
    expect(result.data).toEqual({ one: null, two: null, free: 0 });
  });

  it("takes the methods of @Resolver('Query') for root resolvers, as Nest does", async () => {
    @Resolver('Query')
    class Root {
      @ResolveField() one() {
        return 1;
      }
      two() {
        return 2;
      }
    }
    const { query } = await start([Root], { default: perMinute(1) });
    const { data } = await query('{ one two a: one b: two }');
    expect(data).toEqual({ one: 1, two: 2, a: null, b: null });
  });

  it('limits a resolver that a factory provides', async () => {
    @Resolver()
    class Root {
      @Query('one') one() {
        return 1;
      }
      @Query('two') @RateLimit(perMinute(1, { key: 'user' })) two() {
        return 2;
      }
    }
    const provider = { provide: Root, useFactory: () => new Root() };
    const { query } = await start([provider], { default: perMinute(1) });
    const { data } = await query('{ one two a: one b: two }');
    expect(data).toEqual({ one: 1, two: 2, a: null, b: null });
  });

  it('finds the address under a context of the app', async () => {
    @Resolver()
    class Root {
      @Query('one') @RateLimit(perMinute(1)) one() {
        return 1;
      }
    }
    const { query } = await start([Root], { trustProxy: 1 }, { context: () => ({ mine: true }) });
    const from = async (address: string) =>
      codesOf(await query('{ one }', { 'x-forwarded-for': address }));
    expect([await from('192.0.2.1'), await from('192.0.2.2'), await from('192.0.2.1')]).toEqual([
      [],
      [],
      [REFUSED],
    ]);
  });

  it("reaches the guard's budget from the service, over HTTP and over a socket", async () => {
    @Resolver()
    class Root {
      constructor(@Inject(LimiterService) private readonly limiter: LimiterService) {}

      @Query('one')
      @RateLimit('shared')
      async one(@Context() context: any) {
        return (await this.limiter.peek('shared', context.req ?? context.request)).remaining;
      }
    }
    const { query, connect } = await start([Root], { policies: { shared: perMinute(5) } });
    expect((await query('{ one }')).data).toEqual({ one: 4 });
    const overSocket = connect().subscribe('{ one }');
    await expect.poll(() => overSocket.data, PATIENTLY).toEqual([{ one: 3 }]);
  });

  it('works code-first, with a user that a guard leaves on the request', async () => {
    onTestFinished(() => TypeMetadataStorage.clear());
    const auth: CanActivate = {
      canActivate(context) {
        const { req } = GqlExecutionContext.create(context).getContext();
        if (!req.headers.authorization) throw new UnauthorizedException();
        req.user = { sub: req.headers.authorization };
        return true;
      },
    };
    @ObjectType()
    class Essay {
      @Field(() => Int) words!: number;
    }
    @Resolver(() => Essay)
    @UseGuards(auth)
    class Essays {
      @Query(() => Essay, { nullable: true })
      @RateLimit(perMinute(10, { key: 'user' }))
      @TokenCost(({ body }) => body.words)
      essay(@Args('words', { type: () => Int }) words: number) {
        return { words };
      }

      @ResolveField(() => Int, { nullable: true })
      @RateLimit(perMinute(1, { key: 'user' }))
      grade() {
        return 1;
      }
    }
    const { query } = await startGraphql(driver, {
      providers: [Essays],
      graphql: { fieldResolverEnhancers: ['guards'] },
    });
    const ask = async (authorization: string, words: number) =>
      (await query(`{ essay(words: ${words}) { grade } }`, { authorization })).data.essay;
    expect(await ask('ann', 9)).toEqual({ grade: 1 });
    expect(await ask('ann', 2)).toBeNull();
    expect(await ask('ann', 1)).toEqual({ grade: null });
    expect(await ask('bob', 10)).toEqual({ grade: 1 });
  });

  describe('a field resolver', () => {
    function books(...decorators: MethodDecorator[]) {
      @Resolver('Book')
      class Books {
        @Query('books') books() {
          return BOOKS;
        }
        @ResolveField('summary') async summary(@Parent() { id }: any) {
          return id;
        }
      }
      const method = Object.getOwnPropertyDescriptor(Books.prototype, 'summary')!;
      for (const apply of decorators) apply(Books.prototype, 'summary', method);
      return Books;
    }
    const SUMMARIES = '{ books { summary } }';

    it.each([[['guards']], [['guards', 'filters']]])(
      'is charged for each parent with %j',
      async (fieldResolverEnhancers) => {
        const { query, logs } = await start(
          [books(RateLimit(perMinute(2)))],
          {},
          { fieldResolverEnhancers },
        );
        const { data, errors } = await query(SUMMARIES);
        expect(data.books).toEqual([{ summary: 1 }, { summary: 2 }, { summary: null }]);
        expect(errors).toMatchObject([{ extensions: { code: REFUSED, retryAfterMs: 60_000 } }]);
        expect(logs.error).toEqual([]);
      },
    );

    const settling = () =>
      books(RateLimit('tokens'), TokenCost({ estimate: 20, actual: (id) => id }));
    const policies = { tokens: perMinute(100, { key: 'global' }) };

    it('settles for each parent', async () => {
      const { query, limiter } = await start(
        [settling()],
        { policies },
        { fieldResolverEnhancers: ['guards', 'interceptors'] },
      );
      await query(SUMMARIES);
      expect((await limiter.peek('tokens')).remaining).toBe(94);
    });

    it('gets a reservation of its own for each parent', async () => {
      @Resolver('Book')
      class Books {
        @Query('books') books() {
          return BOOKS;
        }
        @ResolveField('summary')
        @RateLimit('tokens')
        @TokenCost(20)
        summary(@Parent() { id }: any, @Reserved() reservation: Reservation) {
          return reservation.settle(id);
        }
      }
      const { query, limiter } = await start(
        [Books],
        { policies },
        { fieldResolverEnhancers: ['guards'] },
      );
      await query(SUMMARIES);
      expect((await limiter.peek('tokens')).remaining).toBe(94);
    });

    it("sends the service's refusal when filters run on fields", async () => {
      @Resolver('Book')
      class Books {
        constructor(@Inject(LimiterService) private readonly limiter: LimiterService) {}

        @Query('books') books() {
          return BOOKS;
        }
        @ResolveField('summary') async summary() {
          return (await this.limiter.consume('tokens', undefined, { cost: 50 })).remaining;
        }
      }
      const { query } = await start([Books], { policies }, { fieldResolverEnhancers: ['filters'] });
      expect(codesOf(await query(SUMMARIES))).toEqual([REFUSED]);
    });

    it('stops start-up without guards on fields', async () => {
      await expect(start([books(RateLimit(perMinute(2)))])).rejects.toThrow(
        /Books\.summary would never run.*fieldResolverEnhancers: \['guards'\]/,
      );
    });

    it('stops start-up if it settles without interceptors on fields', async () => {
      await expect(
        start([settling()], { policies }, { fieldResolverEnhancers: ['guards'] }),
      ).rejects.toThrow(/Books\.summary would never run.*\['guards', 'interceptors'\]/);
    });

    it.each([
      [[], 0],
      [['guards'], 2],
    ])(
      "takes its class's limit only if guards run on fields: %j",
      async (fieldResolverEnhancers, refusals) => {
        const Books = books();
        RateLimit(perMinute(1))(Books);
        const { query } = await start([Books], {}, { fieldResolverEnhancers });
        expect(codesOf(await query(SUMMARIES))).toHaveLength(refusals);
        expect(codesOf(await query(SUMMARIES))).toEqual([REFUSED]);
      },
    );

    it('stops start-up if the limit of its class would reach no query', async () => {
      @Resolver('Book')
      @RateLimit(perMinute(1))
      class Fields {
        @ResolveField('summary') summary() {}
      }
      await expect(start([Fields])).rejects.toThrow('Fields.summary would never run');
    });
  });
});
