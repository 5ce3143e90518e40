import { expect, it, onTestFinished, vi } from 'vitest';
import { fakeClock } from '../support/app.js';
import { describeServers, startOn } from './support/backends.js';

/** What a process believes of the rows and the time may be out of date, and must decide nothing. */

describeServers(['PostgreSQL'], (backend) => {
  it('settles a charge that is newer than the row that it saw last', async () => {
    const api = { key: 'user', limit: 100, window: '1h', algorithm: 'token-bucket' } as const;
    const options = { policies: { api }, clock: fakeClock().read };
    const { limiter, states } = await startOn(backend.target(), options);
    // With no time passing the server counts as near, however busy the machine is.
    const stopped = vi.spyOn(performance, 'now').mockReturnValue(performance.now());
    onTestFinished(() => stopped.mockRestore());

    await limiter.reserve('api', 'ann', { cost: 10 });
    // The rows of a batch with this many keys are not kept.
    const callers = ['ann', ...Array.from({ length: 20 }, (_, index) => `other-${index}`)];
    const [held] = await Promise.all(
      callers.map((key) => limiter.reserve('api', key, { cost: 10 })),
    );
    await held.settle(1);
    expect(states()).toEqual([]);
    expect(await limiter.peek('api', 'ann')).toMatchObject({ remaining: 89, degraded: false });
  });
});
