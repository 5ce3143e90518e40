import { describe, expect, it, onTestFinished } from 'vitest';
import { isInstalled, startPostgres, startRedis } from '../support/servers/index.mjs';
import { chat, drain, FREE, startGateway, streamed } from './gateway.js';

describe.each([
  ['redis-server', startRedis],
  ['postgres', startPostgres],
] as const)('two gateways on one %s', (program, start) => {
  it.runIf(isInstalled(program))('share their budgets and slots', async () => {
    const server = await start();
    onTestFinished(() => server.stop());
    const one = await startGateway({ STORE_URL: server.url });
    const other = await startGateway({ STORE_URL: server.url });
    const patiently = { timeout: 20_000 };
    for (const { limiter } of [one, other]) {
      await expect
        .poll(() => limiter.peek('plan', { user: FREE }), patiently)
        .toMatchObject({ degraded: false });
    }

    await one.client.create(chat('good morning'));
    await drain(await other.client.create(streamed('good morning')));
    for (const { used } of [one, other]) {
      await expect
        .poll(used, patiently)
        .toEqual({ requests: 2, input: 6, output: 12, 'daily-spend': 54, concurrency: 0 });
    }

    const stream = await one.client.create(streamed('a '.repeat(3500), { max_tokens: 3500 }));
    expect(await other.used()).toMatchObject({ output: 3512, concurrency: 1 });
    await expect(other.client.create(chat('hello'))).rejects.toMatchObject({
      error: { violated: ['output'] },
    });
    stream.controller.abort();
    await expect.poll(other.used, patiently).toMatchObject({ output: 3512, concurrency: 0 });
  });
});
