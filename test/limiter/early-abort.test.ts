import { expect, it } from 'vitest';
import { fakeClock, startService } from '../support/app.js';

it('charges nothing for a call that is aborted while its key is looked up', async () => {
  const api = { key: () => Promise.resolve('ann'), limit: 5, window: '1m' } as const;
  const { limiter } = await startService({ policies: { api }, clock: fakeClock().read });
  const controller = new AbortController();
  const call = limiter.consume('api', { user: {} }, { maxWait: '1s', signal: controller.signal });
  controller.abort(new Error('gone'));
  await expect(call).rejects.toThrow('gone');
  expect(await limiter.peek('api', 'ann')).toMatchObject({ remaining: 5 });
});
