import type { Limit } from 'nestjs-token-limiter';

export const PLANS = {
  free: { requests: 20, input: 20_000, output: 4_000, microdollars: 250_000, concurrency: 2 },
  pro: { requests: 600, input: 500_000, output: 100_000, microdollars: 50e6, concurrency: 20 },
};

export type Plan = keyof typeof PLANS;

/** They are decided together: a request that one of them refuses is charged on none. */
export function limitsOf(plan: Plan): Limit[] {
  const { requests, input, output, microdollars, concurrency } = PLANS[plan];
  return [
    { name: 'requests', key: 'user', limit: requests, window: '1m', unit: 'requests' },
    { name: 'input', key: 'user', limit: input, window: '1m', unit: 'input' },
    { name: 'output', key: 'user', limit: output, window: '1m', unit: 'output' },
    {
      name: 'daily-spend',
      key: 'user',
      limit: microdollars,
      window: '1d',
      unit: 'microdollars',
      algorithm: 'fixed-window', // starts again at midnight UTC
    },
    { name: 'concurrency', key: 'user', concurrency },
  ];
}

/** At $1 for a million tokens in and $4 for a million out, whichever model is asked for. */
export function costOf(input: number, output: number): Record<string, number> {
  return { input, output, microdollars: input + 4 * output };
}
