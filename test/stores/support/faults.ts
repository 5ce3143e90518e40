import { setImmediate } from 'node:timers/promises';
import type { Decision, RateLimitOptions } from 'nestjs-token-limiter';
import { expect } from 'vitest';
import { startOn, type Target } from './backends.js';

export const TIMEOUT_MS = 1000;
export const POLICY = { key: 'user', limit: 10, window: '1h' } as const;

/** The module with a short `storeTimeout` and one policy, `api`, of 10 an hour. */
export async function startFragile(target: Target, more?: RateLimitOptions) {
  const options = { storeTimeout: `${TIMEOUT_MS}ms`, policies: { api: POLICY } } as const;
  const service = await startOn(target, { ...options, ...more });
  const peek = (caller = 'ann') => service.limiter.peek('api', caller);
  return {
    ...service,
    peek,
    consume: (caller = 'ann') => service.limiter.tryConsume('api', caller),
    /** Waits for the store without calling it, since recovery must not need traffic. */
    recovery: () =>
      expect.poll(() => service.states().at(-1), { timeout: 30_000 }).toBe('store-up'),
  };
}

/** The decision if it comes before the event loop turns, and so before any server could answer. */
export const atOnce = (call: Promise<Decision>) => Promise.race([call, setImmediate('it waited')]);

/** Blocks the event loop, as a long computation would. */
export function stall(ms: number) {
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);
}
