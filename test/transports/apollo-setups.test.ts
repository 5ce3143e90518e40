import { ApolloDriver, ApolloFederationDriver } from '@nestjs/apollo';
import { GraphQLModule, Query, ResolveReference, Resolver } from '@nestjs/graphql';
import { RateLimit, TokenCost } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { type AppSetup, fakeClock, startApp } from '../support/app.js';
import { codesOf } from './support/graphql.js';

async function start(graphql: object, setup: AppSetup) {
  const { post } = await startApp({
    ...setup,
    options: { clock: fakeClock().read, trustProxy: 1 },
    imports: [GraphQLModule.forRoot({ playground: false, ...graphql } as any)],
  });
  return async (query: string, address = '192.0.2.1') =>
    (await post('/graphql', { body: { query }, headers: { 'x-forwarded-for': address } })).body;
}

describe('Apollo on Fastify', () => {
  it('limits each address by itself', async () => {
    @Resolver()
    class Root {
      @Query('one')
      @RateLimit({ limit: 1, window: '1m' })
      one() {
        return 1;
      }
    }
    const query = await start(
      { driver: ApolloDriver, typeDefs: 'type Query { one: Int }' },
      { platform: 'fastify', providers: [Root] },
    );
    expect(await query('{ one }')).toEqual({ data: { one: 1 } });
    expect((await query('{ one }')).errors).toMatchObject([
      { extensions: { code: 'RATE_LIMITED', retryAfterMs: 60_000 } },
    ]);
    expect(await query('{ one }', '192.0.2.2')).toEqual({ data: { one: 1 } });
  });
});

describe('an Apollo subgraph', () => {
  const subgraph = {
    driver: ApolloFederationDriver,
    typeDefs: 'type Book @key(fields: "id") { id: Int, pages: Int } type Query { one: Int }',
  };
  const books = (...ids: number[]) => {
    const references = ids.map((id) => `{ __typename: "Book", id: ${id} }`).join(', ');
    return `{ _entities(representations: [${references}]) { ... on Book { pages } } }`;
  };

  it('charges and settles each reference of a query by itself', async () => {
    @Resolver('Book')
    class Books {
      @ResolveReference()
      @RateLimit({ limit: 100, window: '1m' })
      @TokenCost({ estimate: 40, actual: ({ pages }: any) => pages })
      async find({ id }: { id: number }) {
        return { id, pages: id };
      }
    }
    const query = await start(
      { ...subgraph, fieldResolverEnhancers: ['guards', 'interceptors'] },
      { providers: [Books] },
    );
    const first = await query(books(20, 30, 5));
    expect(first.data._entities).toEqual([{ pages: 20 }, { pages: 30 }, null]);
    expect(codesOf(first)).toEqual(['RATE_LIMITED']);
    expect(codesOf(await query(books(11)))).toEqual([]);
    expect(codesOf(await query(books(1)))).toEqual(['RATE_LIMITED']);
    expect(codesOf(await query(books(1), '192.0.2.2'))).toEqual([]);
  });

  it('does not start with a limit on a reference resolver that Nest would not guard', async () => {
    @Resolver('Book')
    class Books {
      @ResolveReference()
      @RateLimit({ limit: 1, window: '1m' })
      find(book: object) {
        return book;
      }
    }
    await expect(start(subgraph, { providers: [Books] })).rejects.toThrow(
      /Books\.find.*fieldResolverEnhancers/s,
    );
  });
});
