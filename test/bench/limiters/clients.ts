import type { LimiterSetup } from './subject.js';

/** No two contenders share a table or a key. */
export const OWN_NAME = `bench_${process.pid}`;

export async function redisClient(client: LimiterSetup['client']) {
  const url = process.env.BENCH_redis!;
  if (client === 'node-redis') {
    const { createClient } = await import('redis');
    // Its default starts a timer for each command.
    return createClient({ url, commandOptions: { timeout: 0 } }).connect();
  }
  const { Redis } = await import('ioredis');
  const redis = new Redis(url, { enableAutoPipelining: client === 'ioredis-pipelined' });
  await redis.ping();
  return redis;
}

export async function postgresPool(size: LimiterSetup['client']) {
  const { Pool } = await import('pg');
  const max = Number(size ?? 10);
  return new Pool({ connectionString: process.env.BENCH_postgres, max, idleTimeoutMillis: 0 });
}
