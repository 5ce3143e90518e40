import type { Decision } from 'nestjs-token-limiter';
import { steadyClock } from '../../../lib/core/clock.js';
import type { Budget, LimiterSetup, Subject } from './subject.js';

/** The least that gives a `Decision`: one clock reading and one counter, which never expires. */
export function open(_: LimiterSetup, { limit, windowMs }: Budget): Subject {
  const counters = new Map<string, { used: number }>();
  return {
    async call(key): Promise<Decision> {
      let counter = counters.get(key);
      if (!counter) counters.set(key, (counter = { used: 0 }));
      const allowed = ++counter.used <= limit;
      const remaining = limit - counter.used;
      const now = steadyClock();
      const resetMs = (Math.floor(now / windowMs) + 1) * windowMs - now;
      const status = { name: 'api', unit: 'tokens', windowMs, allowed, limit, remaining, resetMs };
      return {
        allowed,
        retryAfterMs: 0,
        limit,
        remaining,
        resetMs,
        limits: [status],
        degraded: false,
      };
    },
    isAdmitted: ({ allowed }: Decision) => allowed,
  };
}
