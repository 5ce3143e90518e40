import type { AddressInfo } from 'node:net';
import type { DynamicModule, INestApplication } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Client } from 'undici';
import { HOST } from './transport.js';

/** The cheapest way to trust one proxy, since it parses no address. Fastify takes no count. */
const isNearest = (_address: string, hop: number) => hop === 0;

/** Callers are told apart by `X-Forwarded-For`, as behind a proxy. */
async function adapterFor(platform: string) {
  if (platform === 'fastify') {
    const { FastifyAdapter } = await import('@nestjs/platform-fastify');
    return new FastifyAdapter({ trustProxy: isNearest });
  }
  const { ExpressAdapter } = await import('@nestjs/platform-express');
  const adapter = new ExpressAdapter();
  adapter.set('trust proxy', isNearest);
  return adapter;
}

export async function listen(
  module: DynamicModule,
  platform: string,
  configure?: (app: INestApplication) => unknown,
) {
  const app = await NestFactory.create(module, await adapterFor(platform), {
    logger: false,
    abortOnError: false,
  });
  configure?.(app);
  const server = app.getHttpServer();
  // Connections stay open while the other contenders have their turns.
  server.keepAliveTimeout = 0;
  await app.listen(0, HOST);
  return (server.address() as AddressInfo).port;
}

/**
 * One kept-alive connection, which sends a GET, or a POST if there is a body. Node's own client
 * takes longer over a request than the server does, and would leave that idle for most of a turn.
 */
export function httpConnection(port: number, path: string, body?: string) {
  const client = new Client(`http://${HOST}:${port}`, { keepAliveTimeout: 600_000 });
  const method = body ? 'POST' : 'GET';
  const type = body ? { 'content-type': 'application/json' } : {};
  return (caller: string) =>
    new Promise<{ status: number; text: string }>((resolve, reject) => {
      const answer = { status: 0, text: '' };
      client.dispatch(
        { path, method, body, headers: { 'x-forwarded-for': caller, ...type } },
        {
          onRequestStart() {},
          onResponseStart: (_, status) => void (answer.status = status),
          onResponseData: (_, chunk) => void (answer.text += chunk.toString()),
          onResponseEnd: () => resolve(answer),
          onResponseError: (_, error) => reject(error),
        },
      );
    });
}
