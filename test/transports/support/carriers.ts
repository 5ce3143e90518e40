import { status } from '@grpc/grpc-js';
import { type ArgumentsHost, Body, Controller, Post, type Type } from '@nestjs/common';
import { Args, Query, Resolver } from '@nestjs/graphql';
import { GrpcMethod, MessagePattern, Payload } from '@nestjs/microservices';
import { MessageBody, SubscribeMessage, WebSocketGateway } from '@nestjs/websockets';
import type { LimiterService } from 'nestjs-token-limiter';
import { firstValueFrom, throwError } from 'rxjs';
import { type AppSetup, PLATFORMS, startApp } from '../../support/app.js';
import { DRIVERS, startGraphql } from './graphql.js';
import { HOSTINGS, startGrpc, startMicroservice } from './microservices.js';
import { hasRedis } from './redis.js';
import { LIBRARIES, startSockets } from './sockets.js';

export interface Job {
  tokens?: number;
  login?: string;
}

/** What a client makes of a reply. An error that is not this package's has no code. */
export type Answer = { used: number } | { code?: string; retryAfterMs?: number | null };

/** One transport, as far as the shared behaviours need to know it. */
export interface Carrier {
  name: string;
  isMissing?: boolean;
  hasGlobalFilters: boolean;
  /** False where a broker stands between the client and the app. */
  seesLeaving: boolean;
  /** The decorators of the class, of its method `call`, and of that method's first parameter. */
  decorators(): [ClassDecorator, MethodDecorator, ParameterDecorator];
  jobOf(host: ArgumentsHost): Job;
  /** Where an auth guard leaves the user. */
  holderOf(host: ArgumentsHost): { user?: unknown };
  /** What an app's filter does to answer with the code `MINE`. */
  refuse(host: ArgumentsHost): unknown;
  start(
    type: Type,
    setup: AppSetup,
  ): Promise<{
    call: (job: Job) => Promise<Answer>;
    /** Hangs up on every call. */
    leave: () => unknown;
    limiter: LimiterService;
    logs: { error: string[] };
  }>;
}

const MINE = { code: 'MINE' };
/** What other transports put in the place of these statuses. */
const CODES: Record<number, string> = { 400: 'BAD_REQUEST', 503: 'SERVICE_UNAVAILABLE' };
const errorOf = ({ code, retryAfterMs }: any): Answer => ({ code, retryAfterMs });

const http = PLATFORMS.map((platform): Carrier => ({
  name: `HTTP on ${platform}`,
  hasGlobalFilters: true,
  seesLeaving: true,
  decorators: () => [Controller(), Post(), Body()],
  jobOf: (host) => host.switchToHttp().getRequest().body,
  holderOf: (host) => host.switchToHttp().getRequest(),
  refuse: (host) => void host.switchToHttp().getResponse().status(418).send(MINE),
  async start(type, setup) {
    const started = await startApp({ ...setup, platform, controllers: [type] });
    const leaving = new AbortController();
    const call = async (job: Job) => {
      const { status, body } = await started.post('/', { body: job, signal: leaving.signal });
      return status === 201 ? body : errorOf({ code: CODES[status], ...body });
    };
    return { ...started, call, leave: () => leaving.abort() };
  },
}));

const typeDefs = 'type Reply { used: Int } type Query { call(tokens: Int, login: String): Reply }';

const graphql = DRIVERS.map((driver): Carrier => ({
  name: driver,
  hasGlobalFilters: true,
  seesLeaving: true,
  decorators: () => [Resolver(), Query('call'), Args()],
  jobOf: (host) => host.getArgByIndex(1),
  holderOf: (host) => host.getArgByIndex(2).req,
  refuse: () => Object.assign(new Error('Mine'), { extensions: MINE }),
  async start(type, { providers = [], ...setup }) {
    const started = await startGraphql(driver, {
      ...setup,
      providers: [type, ...providers],
      graphql: { typeDefs },
    });
    const query = `query ($tokens: Int, $login: String) { call(tokens: $tokens, login: $login) { used } }`;
    const leaving = new AbortController();
    const call = async (variables: Job) => {
      const { body } = await started.post('/graphql', {
        body: { query, variables },
        signal: leaving.signal,
      });
      const extensions = body.errors?.[0].extensions ?? {};
      return (
        body.data.call ?? errorOf(extensions.code === 'INTERNAL_SERVER_ERROR' ? {} : extensions)
      );
    };
    return { ...started, call, leave: () => leaving.abort() };
  },
}));

const sockets = LIBRARIES.map((library): Carrier => ({
  name: library,
  hasGlobalFilters: false,
  seesLeaving: true,
  decorators: () => [WebSocketGateway(), SubscribeMessage('call'), MessageBody()],
  jobOf: (host) => host.switchToWs().getData(),
  holderOf: (host) => host.switchToWs().getClient(),
  refuse: (host) => sendException(host, MINE),
  async start(type, { providers = [], ...setup }) {
    const started = await startSockets(library, { ...setup, providers: [type, ...providers] });
    const closers: (() => void)[] = [];
    const call = async (job: Job) => {
      const { ask, close } = await started.connect();
      closers.push(close);
      const { event, data } = await ask('call', job);
      return event === 'exception' ? errorOf(data) : data;
    };
    return { ...started, call, leave: () => closers.forEach((close) => close()) };
  },
}));

export function sendException(host: ArgumentsHost, data: object) {
  const client = host.switchToWs().getClient();
  if (client.handshake) client.emit('exception', data);
  else client.send(JSON.stringify({ event: 'exception', data }));
}

const messaging = {
  jobOf: (host: ArgumentsHost) => host.switchToRpc().getData(),
  holderOf: (host: ArgumentsHost) => host.switchToRpc().getContext(),
};

const microservices = HOSTINGS.flatMap((hosting) =>
  (['TCP', 'Redis'] as const).map((kind): Carrier => ({
    ...messaging,
    name: `${kind}, ${hosting}`,
    isMissing: kind === 'Redis' && !hasRedis,
    seesLeaving: kind === 'TCP',
    hasGlobalFilters: hosting !== 'hybrid',
    decorators: () => [Controller(), MessagePattern('call'), Payload()],
    refuse: () => throwError(() => MINE),
    async start(type, setup) {
      const started = await startMicroservice(kind, hosting, { ...setup, controllers: [type] });
      const call = (job: Job) => firstValueFrom(started.client.send('call', job)).catch(errorOf);
      return { ...started, call, leave: () => started.client.close() };
    },
  })),
);

const grpc = HOSTINGS.map((hosting): Carrier => ({
  ...messaging,
  name: `gRPC, ${hosting}`,
  seesLeaving: true,
  hasGlobalFilters: hosting !== 'hybrid',
  decorators: () => [Controller(), GrpcMethod('Work', 'Call'), Payload()],
  refuse: () => throwError(() => ({ code: status.ABORTED })),
  async start(type, setup) {
    const started = await startGrpc(hosting, { ...setup, controllers: [type] });
    const failureOf = ({ code: number, metadata }: any): Answer => {
      if (number === status.ABORTED) return MINE;
      const [code] = metadata.get('code');
      const [wait] = metadata.get('retry-after-ms');
      if (number !== status.RESOURCE_EXHAUSTED) return { code };
      return { code, retryAfterMs: wait ? Number(wait) : null };
    };
    const calls: { cancel(): void }[] = [];
    const call = (job: Job) =>
      new Promise<Answer>((resolve) =>
        calls.push(
          started.client.Call(job, (error: unknown, reply: Answer) =>
            resolve(error ? failureOf(error) : reply),
          ),
        ),
      );
    return { ...started, call, leave: () => calls.forEach((each) => each.cancel()) };
  },
}));

export const CARRIERS = [...http, ...graphql, ...sockets, ...microservices, ...grpc];
