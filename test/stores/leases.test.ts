import type { Duration } from 'nestjs-token-limiter';
import { expect, it, onTestFinished, vi } from 'vitest';
import { fakeClock } from '../support/app.js';
import { describeServers, startOn, type Target } from './support/backends.js';

/** Two apps on one slot, with the clock and the timers of both in the test's hands. */
async function startPair(target: Target, maxHold?: Duration) {
  const clock = fakeClock();
  const policies = { api: { key: 'global', concurrency: 1, maxHold } } as const;
  const start = () => startOn(target, { clock: clock.read, policies });
  const [holder, other] = [await start(), await start()];
  vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout'] });
  onTestFinished(() => void vi.useRealTimers());

  const tick = (ms: number) => {
    clock.now += ms;
    vi.advanceTimersByTime(ms);
  };
  return {
    holder,
    other,
    tick,
    isFree: async () => (await other.limiter.peek('api')).allowed,
    pass: async (seconds: number) => {
      for (let second = 0; second < seconds; second++) {
        tick(1000);
        // Calls on one key are answered in order, so this waits for a renewal.
        await holder.limiter.peek('api');
      }
    },
  };
}

describeServers(['Redis', 'PostgreSQL'], ({ target }) => {
  it('keeps a slot for as long as its holder works, and frees it when it ends', async () => {
    const { holder, pass, isFree } = await startPair(target());
    const held = await holder.limiter.reserve('api');
    for (let round = 0; round < 10; round++) {
      await pass(13);
      expect(await isFree()).toBe(false);
    }
    await held.settle(1);
    expect(await isFree()).toBe(true);
    await pass(20);
    expect(await isFree()).toBe(true);
  });

  it.each([10, 30, 50])(
    "frees it at a maxHold of %i s, and never the next holder's",
    async (seconds) => {
      const { holder, other, pass, isFree } = await startPair(target(), `${seconds}s`);
      const held = await holder.limiter.reserve('api');
      await pass(seconds - 1);
      expect(await isFree()).toBe(false);
      await pass(1);
      await other.limiter.reserve('api');
      await held.settle(1);
      expect(await isFree()).toBe(false);
    },
  );

  it('frees a slot that ends while its renewal is under way', async () => {
    const { holder, tick, isFree } = await startPair(target());
    const held = await holder.limiter.reserve('api');
    tick(10_000);
    await held.settle(1);
    expect(await isFree()).toBe(true);
  });

  it('does not bring back a slot that was reset', async () => {
    const { holder, other, pass, isFree } = await startPair(target());
    await holder.limiter.reserve('api');
    await other.limiter.reset('api');
    await pass(20);
    expect(await isFree()).toBe(true);
  });

  it('frees it 30 s after its holder has stopped renewing', async () => {
    const { holder, tick, isFree } = await startPair(target());
    await holder.limiter.reserve('api');
    await holder.module.close();
    tick(29_999);
    expect(await isFree()).toBe(false);
    tick(1);
    expect(await isFree()).toBe(true);
  });
});
