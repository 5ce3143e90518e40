import { expect, it } from 'vitest';
import { GatewayModule } from '../../sample/gateway.module.js';
import { readSettings } from '../../sample/settings.js';

it('listens on loopback, on memory, with the fake model, when nothing is set', () => {
  expect(readSettings({ HOST: '', STORE_URL: ' ' })).toMatchObject({
    host: '127.0.0.1',
    port: 3000,
    storeUrl: undefined,
    upstream: undefined,
  });
});

it('reads values with spaces round them', () => {
  expect(readSettings({ PORT: ' 8080 ', HOST: '::', ACCOUNTS: 'ann: pro :pw:sk-a' })).toMatchObject(
    {
      port: 8080,
      accounts: [{ id: 'ann', plan: 'pro', password: 'pw', apiKey: 'sk-a' }],
    },
  );
});

it.each([
  [{ PORT: '3,000' }, 'PORT must be'],
  [{ PORT: '70000' }, 'PORT must be'],
  [{ HOST: '0.0.0.0' }, 'Set ACCOUNTS'],
  [{ ACCOUNTS: 'ann:pro:pw:sk-a,bob:gold:pw:sk-b' }, 'Entry 2 of ACCOUNTS'],
  [{ ACCOUNTS: 'ann:pro::sk-a' }, 'Entry 1 of ACCOUNTS'],
  [{ UPSTREAM_URL: 'localhost:8000' }, 'UPSTREAM_URL must be'],
  [{ STORE_URL: 'localhost:6379' }, 'STORE_URL must start with'],
])('does not start with %j', (env, message) => {
  expect(() => GatewayModule.register(readSettings(env))).toThrow(message);
});
