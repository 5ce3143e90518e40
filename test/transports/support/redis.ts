import { Redis } from 'ioredis';
import { onTestFinished } from 'vitest';
import { isInstalled, startRedis } from '../../support/servers/index.mjs';

export const hasRedis = isInstalled('redis-server');

/** A server for one test, and a client that is ready. */
export async function connectedRedis() {
  const server = await startRedis();
  onTestFinished(() => server.stop());
  const client = new Redis(server.url, { lazyConnect: true }).on('error', () => {});
  onTestFinished(() => client.disconnect());
  await client.connect();
  return { server, client };
}
