import { applyDecorators, Controller, Logger } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import {
  ClientGrpcProxy,
  type ClientProxy,
  ClientProxyFactory,
  GrpcMethod,
  MessagePattern,
  type RedisOptions,
  type TcpClientOptions,
  Transport,
} from '@nestjs/microservices';
import getPort from 'get-port';
import { firstValueFrom, type Observable } from 'rxjs';
import { type App, type Call, HOST, rootModule } from './transport.js';

const grpcOptions = (port: number) => ({
  package: 'bench',
  protoPath: 'test/bench/transports/ping.proto',
  url: `${HOST}:${port}`,
});

function settingsOf(port: number, variant: string): TcpClientOptions | RedisOptions {
  if (variant === 'tcp') return { transport: Transport.TCP, options: { host: HOST, port } };
  const redis = new URL(process.env.BENCH_redis!);
  return {
    transport: Transport.REDIS,
    options: { host: redis.hostname, port: Number(redis.port) },
  };
}

export async function serve(app: App, variant: string) {
  const isGrpc = variant === 'grpc';
  // Apps that share a Redis server take no port, and their process id tells their patterns apart.
  const port = variant === 'redis' ? process.pid : await getPort({ host: HOST });
  @Controller()
  class PingController {
    @(isGrpc ? GrpcMethod('Ping', 'Ask') : MessagePattern(`ask-${port}`))
    @applyDecorators(...app.decorators)
    ping() {
      return app.handle();
    }
  }
  const settings: object = isGrpc
    ? { transport: Transport.GRPC, options: grpcOptions(port) }
    : settingsOf(port, variant);
  const module = rootModule(app, { controllers: [PingController] });
  const service = await NestFactory.createMicroservice(module, {
    ...settings,
    logger: false,
    abortOnError: false,
  });
  await service.listen();
  return port;
}

type Ask = (question: { caller: string }) => Observable<{ ok: boolean }>;

const redisClients = new Map<number, ClientProxy>();

// The clients would log into the tables.
Logger.overrideLogger(false);

export async function connect(port: number, variant: string): Promise<Call> {
  let ask: Ask;
  if (variant === 'grpc') {
    ({ ask } = new ClientGrpcProxy(grpcOptions(port)).getService<{ ask: Ask }>('Ping'));
  } else {
    // On Redis every client of a pattern gets every reply, so one serves all the callers.
    const shared = variant === 'redis' ? redisClients.get(port) : undefined;
    const client = shared ?? ClientProxyFactory.create(settingsOf(port, variant));
    if (variant === 'redis') redisClients.set(port, client);
    ask = (question) => client.send(`ask-${port}`, question);
  }
  return (caller) =>
    firstValueFrom(ask({ caller })).then(
      ({ ok }) => ok,
      () => false,
    );
}
