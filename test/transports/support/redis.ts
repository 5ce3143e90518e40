import { Redis } from 'ioredis';
import { RedisStore } from 'nestjs-token-limiter';
import { onTestFinished } from 'vitest';
import { REQUIRED } from '../../support/servers/choice.mjs';
import { startRedis } from '../../support/servers/index.mjs';

/** `npm test` starts no server, unless the run requires them. */
export const hasRedis = REQUIRED !== undefined;

/** A server for one test, and the module's options to use it. */
export async function connectedRedis() {
  const server = await startRedis();
  onTestFinished(() => server.stop());
  const client = new Redis(server.url, { lazyConnect: true }).on('error', () => {});
  onTestFinished(() => client.disconnect());
  await client.connect();
  return {
    // So long that a loaded machine is not taken for an outage.
    options: { store: new RedisStore(client), storeTimeout: '10s' } as const,
    /** Makes each of the store's calls fail at once. */
    fail: () => server.command('ACL', 'SETUSER', 'default', '-@scripting'),
    recover: () => server.command('ACL', 'SETUSER', 'default', '+@scripting'),
  };
}
