import { applyDecorators } from '@nestjs/common';
import { GraphQLModule, Query, Resolver } from '@nestjs/graphql';
import { type App, type Call, rootModule } from './transport.js';
import { httpConnection, listen } from './web.js';

export async function serve(app: App, variant: string) {
  @Resolver()
  class PingResolver {
    @Query('ping')
    @applyDecorators(...app.decorators)
    ping() {
      return app.handle().ok;
    }
  }
  const isApollo = variant === 'apollo';
  const graphql = GraphQLModule.forRoot({
    driver: isApollo
      ? (await import('@nestjs/apollo')).ApolloDriver
      : (await import('@nestjs/mercurius')).MercuriusDriver,
    typeDefs: 'type Query { ping: Boolean }',
  });
  const module = rootModule(app, { imports: [graphql], providers: [PingResolver] });
  return listen(module, isApollo ? 'express' : 'fastify');
}

export async function connect(port: number): Promise<Call> {
  const send = httpConnection(port, '/graphql', JSON.stringify({ query: '{ ping }' }));
  return async (caller) => (await send(caller)).text.includes('"ping":true');
}
