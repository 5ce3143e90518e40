import { type Account, DEMO_ACCOUNTS, readAccounts } from './auth/accounts.js';

export interface Settings {
  host: string;
  port: number;
  accounts: Account[];
  /** Without one, budgets are kept in memory. */
  storeUrl?: string;
  /** Without one, the fake model answers. */
  upstream?: { baseURL: string; apiKey: string };
  /** For tests. */
  clock?: () => number;
}

export function readSettings(env: NodeJS.ProcessEnv): Settings {
  const read = (name: string): string | undefined => env[name]?.trim() || undefined;
  const host = read('HOST') ?? '127.0.0.1';
  const port = read('PORT') ?? '3000';
  const accounts = read('ACCOUNTS');
  const baseURL = read('UPSTREAM_URL');

  if (!/^\d+$/.test(port) || Number(port) > 65_535) {
    throw new Error(`PORT must be a number from 0 to 65535, not ${JSON.stringify(port)}`);
  }
  if (!accounts && !['127.0.0.1', '::1', 'localhost'].includes(host)) {
    throw new Error('The demo keys are public. Set ACCOUNTS to listen on a HOST beyond loopback');
  }
  if (baseURL && !(/^https?:\/\//i.test(baseURL) && URL.canParse(baseURL))) {
    throw new Error('UPSTREAM_URL must be a URL that starts with http:// or https://');
  }
  return {
    host,
    port: Number(port),
    accounts: accounts ? readAccounts(accounts) : DEMO_ACCOUNTS,
    storeUrl: read('STORE_URL'),
    // The client insists on a key, though a local server needs none.
    upstream: baseURL ? { baseURL, apiKey: read('UPSTREAM_API_KEY') ?? 'none' } : undefined,
  };
}
