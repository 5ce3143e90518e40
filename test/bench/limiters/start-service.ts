import 'reflect-metadata';
import { NestFactory } from '@nestjs/core';
import {
  type Decision,
  LimiterFactory,
  LimiterService,
  PostgresStore,
  RateLimitException,
  RateLimitModule,
  type RateLimitOptions,
  RedisStore,
} from 'nestjs-token-limiter';
import { OWN_NAME, postgresPool, redisClient } from './clients.js';
import type { StoreName } from './subject.js';

const STORES = {
  memory: async () => undefined,
  redis: async () => new RedisStore(await redisClient('ioredis'), { prefix: `${OWN_NAME}:` }),
  postgres: async () => new PostgresStore(await postgresPool(undefined), { table: OWN_NAME }),
};

/** The module as an app gets it, on a client with default settings. */
export async function startModule(storeName: StoreName, options: RateLimitOptions) {
  const module = RateLimitModule.forRoot({ ...options, store: await STORES[storeName]() });
  const app = await NestFactory.createApplicationContext(module, { logger: ['error', 'warn'] });
  return { service: app.get(LimiterService), factory: app.get(LimiterFactory) };
}

/** Throws on anything but a decision that the store made and counted. */
export function isAdmitted(decision: Decision): boolean {
  if (decision instanceof RateLimitException) return isAdmitted(decision.decision);
  if (decision instanceof Error) throw decision;
  if (decision.degraded) throw new Error('A decision was made without the store');
  return decision.allowed && decision.remaining < decision.limit;
}
