import { ApolloDriver } from '@nestjs/apollo';
import { GraphQLModule } from '@nestjs/graphql';
import { MercuriusDriver } from '@nestjs/mercurius';
import { createClient } from 'graphql-ws';
import { onTestFinished } from 'vitest';
import { WebSocket } from 'ws';
import { type AppSetup, startApp } from '../../support/app.js';

export const DRIVERS = ['Apollo', 'Mercurius'] as const;
export type Driver = (typeof DRIVERS)[number];

const STOCK = {
  Apollo: { driver: ApolloDriver, playground: false, subscriptions: { 'graphql-ws': true } },
  Mercurius: { driver: MercuriusDriver, subscription: { fullWsTransport: true } },
};

/** An app with the driver's stock context. It is code-first unless `graphql` has `typeDefs`. */
export async function startGraphql(
  driver: Driver,
  { graphql = {}, ...setup }: AppSetup & { graphql?: object },
) {
  const options: any = { ...STOCK[driver], autoSchemaFile: !('typeDefs' in graphql), ...graphql };
  const started = await startApp({
    ...setup,
    platform: driver === 'Apollo' ? 'express' : 'fastify',
    imports: [GraphQLModule.forRoot(options)],
  });

  const query = async (text: string, headers?: Record<string, string>) =>
    (await started.post('/graphql', { body: { query: text }, headers })).body;

  /** Opens one graphql-ws connection. */
  const connect = (headers?: Record<string, string>) => {
    const client = createClient({
      url: `ws://127.0.0.1:${started.port}/graphql`,
      webSocketImpl: class extends WebSocket {
        constructor(url: string, protocol: string) {
          super(url, protocol, { headers });
        }
      },
      retryAttempts: 0,
      lazy: false,
      onNonLazyError: () => {},
    });
    const close = async () => client.dispose();
    onTestFinished(() => close().catch(() => {}));
    const subscribe = (text: string) => {
      const seen = { data: [] as unknown[], errors: [] as any[], isComplete: false };
      const stop = client.subscribe(
        { query: text },
        {
          next: ({ data, errors }) => (errors ? seen.errors.push(...errors) : seen.data.push(data)),
          error: (errors) => seen.errors.push(...[errors].flat()),
          complete: () => (seen.isComplete = true),
        },
      );
      return Object.assign(seen, { stop });
    };
    return { subscribe, close };
  };
  return { ...started, query, connect };
}

/** The codes of the errors in a result. */
export function codesOf({ errors = [] }: { errors?: any[] }) {
  return errors.map(({ extensions }) => extensions?.code);
}
