import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { expect, it } from 'vitest';

it('the default store warns in a cluster worker, and a chosen one does not', async () => {
  const script = fileURLToPath(new URL('cluster-worker.mjs', import.meta.url));
  const { stdout } = await promisify(execFile)(process.execPath, [script]);
  expect(JSON.parse(stdout)).toEqual({
    primary: [],
    pm2: [expect.stringMatching(/PM2.*RedisStore/)],
    worker: [expect.stringMatching(/cluster.*RedisStore/)],
    chosen: [],
  });
});
