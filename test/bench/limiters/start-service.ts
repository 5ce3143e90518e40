import 'reflect-metadata';
import { NestFactory } from '@nestjs/core';
import * as current from 'nestjs-token-limiter';
import { type Decision, RateLimitException, type RateLimitOptions } from 'nestjs-token-limiter';
import {
  type Client,
  clusterClient,
  mongoClient,
  mysqlPool,
  OWN_NAME,
  postgresPool,
  redisClient,
  sqliteDatabase,
} from './clients.js';
import type { StoreName } from './subject.js';

type Package = typeof current;

function storesOf(version: Package) {
  const { MemoryStore, MongoStore, MySqlStore, PostgresStore, RedisStore, SqliteStore } = version;
  const postgres = async (on: Client, table: string) =>
    new PostgresStore(await postgresPool(on), { table });
  const mysql = async (on: Client, table: string) => new MySqlStore(await mysqlPool(on), { table });
  return {
    memory: async () => new MemoryStore(),
    redis: async () => new RedisStore(await redisClient('ioredis'), { prefix: `${OWN_NAME}:` }),
    cluster: async () => new RedisStore(await clusterClient('ioredis'), { prefix: `${OWN_NAME}:` }),
    postgres,
    postgres_away: postgres,
    mariadb: mysql,
    mysql,
    mongodb: async (on: Client, collection: string) =>
      new MongoStore((await mongoClient(on)).db(), { collection }),
    sqlite: async () => new SqliteStore(await sqliteDatabase()),
  };
}

/** The module as an app gets it, on a client with default settings. */
export async function startModule(
  store: StoreName,
  options: RateLimitOptions,
  space = OWN_NAME,
  version: Package = current,
) {
  const module = version.RateLimitModule.forRoot({
    ...options,
    store: await storesOf(version)[store]({ store }, space),
  });
  const app = await NestFactory.createApplicationContext(module, { logger: ['error', 'warn'] });
  return { service: app.get(version.LimiterService), factory: app.get(version.LimiterFactory) };
}

/** Throws on anything but a decision that the store made and counted. */
export function isAdmitted(decision: Decision): boolean {
  if (decision instanceof RateLimitException) return isAdmitted(decision.decision);
  if (decision instanceof Error) throw decision;
  if (decision.degraded) throw new Error('A decision was made without the store');
  return decision.allowed && decision.remaining < decision.limit;
}
