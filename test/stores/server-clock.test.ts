import { describe, expect, it } from 'vitest';
import { ALGORITHMS } from '../support/model.js';
import { LONGEST_WINDOW_MS } from '../support/workload/scales.js';
import { describeServers, startOn } from './support/backends.js';

const HOUR_MS = 3_600_000;

describeServers(['Redis', 'PostgreSQL', 'MariaDB', 'MongoDB', 'SQLite'], ({ target }) => {
  /** `before` writes keys as the server would have before its clock stepped by `stepMs`. */
  async function startAroundStep(stepMs: number, limit: object) {
    const where = target();
    const policies = { api: { key: 'user', limit: 2, window: '1m', ...limit } } as const;
    const time = Math.ceil((Date.now() - stepMs) / 60_000) * 60_000;
    const before = await startOn(where, { policies, clock: () => time });
    const after = await startOn(where, { policies });
    return { before: before.limiter, after: after.limiter };
  }

  describe.each(ALGORITHMS)('%s', (algorithm) => {
    it('neither grants budget nor locks out for an hour after a step back', async () => {
      const { before, after } = await startAroundStep(-HOUR_MS, { algorithm });
      await before.consume('api', 'ann', { cost: 2 });
      const wait = async () => (await after.tryConsume('api', 'ann', { cost: 2 })).retryAfterMs;
      expect(await wait()).toBe(60_000);
      // The key's time runs on from there.
      await expect.poll(wait).toBeLessThan(59_900);
      expect(await wait()).toBeGreaterThan(0);
    });

    it('takes a step forward for time that has passed', async () => {
      const { before, after } = await startAroundStep(HOUR_MS, { algorithm });
      await before.consume('api', 'ann', { cost: 2 });
      expect(await after.tryConsume('api', 'ann')).toMatchObject({ allowed: true, remaining: 1 });
    });

    it("holds a window of 366 days by the server's clock", async () => {
      const policies = { api: { key: 'user', limit: 1, window: '366d', algorithm } } as const;
      const { limiter } = await startOn(target(), { policies });
      const { resetMs } = await limiter.consume('api', 'ann');
      const refusal = await limiter.tryConsume('api', 'ann');
      expect(refusal).toMatchObject({ allowed: false, degraded: false });
      expect(resetMs).toBeLessThanOrEqual(LONGEST_WINDOW_MS);
      expect(resetMs - refusal.retryAfterMs).toBeLessThan(60_000);
    });
  });

  it('does not lengthen a block after a step back', async () => {
    const { before, after } = await startAroundStep(-HOUR_MS, {});
    await before.block('api', 'ann', '5m');
    expect(await after.peek('api', 'ann')).toMatchObject({ retryAfterMs: 300_000 });
  });
});
