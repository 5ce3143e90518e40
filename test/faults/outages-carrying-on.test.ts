import type { RateLimitOptions } from 'nestjs-token-limiter';
import { expect, it } from 'vitest';
import { type Backend, describeServers } from '../stores/support/backends.js';
import { POLICY, startBehindLink, startFragile } from '../stores/support/faults.js';
import { fakeClock } from '../support/app.js';

const HOUR = 3_600_000;
const DAY = 24 * HOUR;
const WRITE = /evalsha|COMMIT$|COMMIT\0/i;

/** An app that can lose its link, and one that keeps it and so sees what the store holds. */
async function startPair({ target }: Backend, policies: RateLimitOptions['policies'] = {}) {
  const clock = fakeClock(20_000 * DAY);
  const where = target();
  const options = { clock: clock.read, policies: { api: POLICY, ...policies } };
  const other = await startFragile(where, { ...options, storeTimeout: '20s' });
  const app = await startBehindLink(where, { ...options, storeTimeout: '400ms' });
  const stored = async (policy = 'api', caller = 'ann') => {
    await app.limiter.flush();
    return (await other.limiter.usage(policy, caller))[0];
  };
  return { ...app, clock, other, stored };
}

describeServers(['Redis', 'Redis 6', 'PostgreSQL'], (backend) => {
  it('goes on refusing a spent caller and a blocked one while the server pauses', async () => {
    const policies = { api: { ...POLICY, window: '1d' } } as const;
    const { limiter, consume, recovery } = await startFragile(backend.target(), {
      policies,
      storeTimeout: '400ms',
    });
    await limiter.consume('api', 'ann', { cost: 10 });
    await limiter.block('api', 'bob', '1h');
    await backend.server.freeze();
    const decisions = await Promise.all([consume('ann'), consume('bob'), consume('cat')]);
    backend.server.thaw();
    expect(decisions).toMatchObject([
      { allowed: false, degraded: true, retryAfterMs: expect.closeTo(DAY, -5) },
      { allowed: false, degraded: true, retryAfterMs: expect.closeTo(HOUR, -5) },
      { allowed: true, degraded: true, remaining: 9 },
    ]);
    await recovery();
  });

  it('refuses on the store a new caller who spent all during the outage', async () => {
    const { limiter, consume, goDown, comeBack, lost, stored } = await startPair(backend);
    await goDown();
    await limiter.consume('api', 'ann', { cost: 10 });
    await comeBack();
    expect(await consume()).toMatchObject({ allowed: false, degraded: false });
    expect(await stored()).toMatchObject({ used: 10 });
    expect(lost).toEqual([]);
  });

  it('delivers the freed slots, settles and cancels of earlier charges', async () => {
    const { limiter, goDown, comeBack, lost, stored } = await startPair(backend, {
      slots: { key: 'user', concurrency: 8 },
      tokens: { ...POLICY, limit: 5000 },
    });
    const slots = await Promise.all(
      Array.from({ length: 8 }, () => limiter.reserve('slots', 'ann')),
    );
    const small = await limiter.reserve('tokens', 'ann', { cost: 10 });
    const large = await limiter.reserve('tokens', 'ann', { cost: 1000 });
    await goDown();
    expect(await limiter.peek('slots', 'ann')).toMatchObject({ allowed: false });
    await Promise.all([...slots.map((slot) => slot.settle(1)), small.settle(900), large.cancel()]);
    expect(await limiter.peek('slots', 'ann')).toMatchObject({ remaining: 8, degraded: true });
    expect(await limiter.peek('tokens', 'ann')).toMatchObject({ remaining: 4100, degraded: true });
    await comeBack();
    expect(await stored('slots')).toMatchObject({ used: 0 });
    expect(await stored('tokens')).toMatchObject({ used: 900 });
    expect(lost).toEqual([]);
  });
});

describeServers(['PostgreSQL'], (backend) => {
  it('goes on refusing when one connection is reset, or the app holds the whole pool', async () => {
    const { limiter, consume, link, client, recovery, other, stored } = await startPair(backend);
    await other.limiter.consume('api', 'ann', { cost: 10 });
    await other.limiter.block('api', 'bob', '1h');
    const askForBoth = () => Promise.all([consume('ann'), consume('bob')]);
    const refused = (degraded: boolean) => [0, 1].map(() => ({ allowed: false, degraded }));
    expect(await askForBoth()).toMatchObject(refused(false));

    link.at(/BEGIN/, () => 'lose-request');
    expect(await askForBoth()).toMatchObject(refused(true));
    await recovery();

    const held = await Promise.all(
      Array.from({ length: client.options.max }, () => client.connect()),
    );
    expect(await askForBoth()).toMatchObject(refused(true));
    for (const connection of held) connection.release();
    await recovery();
    expect(await stored()).toMatchObject({ used: 10 });
    expect(await limiter.health()).toEqual({ up: true });
  });

  it('neither repeats a charge whose reply was lost, nor hides that its refund is lost', async () => {
    const { limiter, link, recovery, lost, stored } = await startPair(backend);
    link.at(WRITE, () => 'lose-reply');
    const reservation = await limiter.reserve('api', 'ann', { cost: 6 });
    expect(reservation.decision.degraded).toBe(true);
    await reservation.settle(2);
    await recovery();
    expect(await stored()).toMatchObject({ used: 6 });
    expect(lost).toMatchObject([{ policy: 'api', key: 'ann', cost: -4 }]);
  });

  it.each([
    { actual: 2, cost: -4 },
    { actual: 9, cost: 3 },
  ])(
    'reports a settle at $actual whose fate is unknown, and sends it once',
    async ({ actual, cost }) => {
      const { limiter, link, recovery, lost, logs, stored } = await startPair(backend);
      const reservation = await limiter.reserve('api', 'ann', { cost: 6 });
      link.at(WRITE, () => 'lose-reply');
      await reservation.settle(actual);
      await recovery();
      expect(await stored()).toMatchObject({ used: actual });
      expect(lost).toMatchObject([{ policy: 'api', key: 'ann', cost }]);
      expect(logs.error).toContainEqual(expect.stringContaining(`A correction of ${cost}`));
    },
  );

  it('sends again a delivery that was cut off before it could take effect', async () => {
    const { limiter, link, goDown, comeBack, lost, stored, states } = await startPair(backend);
    await goDown();
    await limiter.consume('api', 'ann', { cost: 3 });
    const once = limiter.events$.subscribe(({ type }) => {
      if (type !== 'store-up') return;
      once.unsubscribe();
      link.at(/BEGIN/, () => 'lose-request');
    });
    await comeBack();
    await expect.poll(states).toEqual(['store-down', 'store-up', 'store-down', 'store-up']);
    expect(await stored()).toMatchObject({ used: 3 });
    expect(lost).toEqual([]);
  });
});

describeServers(['Cluster'], (backend) => {
  const policies = {
    api: [
      { key: 'user', limit: 10, window: '1h' },
      { key: ({ user }) => user.org, name: 'org', limit: 15, window: '1h' },
    ],
  } satisfies RateLimitOptions['policies'];
  const members = Array.from({ length: 30 }, (_, id) => ({ user: { id, org: `org-${id}` } }));

  it('applies an adjustment once on each node, and completes it after a 503', async () => {
    const { limiter, recovery } = await startFragile(backend.target(), { policies });
    const recordAll = () =>
      Promise.allSettled(
        members.map((who) => limiter.recordUsage('api', who, { cost: 4, id: 'a' })),
      );
    await backend.server.nodes[0].freeze();
    const first = await recordAll();
    backend.server.nodes[0].thaw();
    expect(new Set(first.map(({ status }) => status))).toEqual(new Set(['fulfilled', 'rejected']));
    await recovery();
    await recordAll();
    expect(await recordAll()).toEqual(members.map(() => ({ status: 'fulfilled', value: false })));
    for (const who of members) {
      expect(await limiter.usage('api', who)).toMatchObject([{ used: 4 }, { used: 4 }]);
    }
  });

  it('delivers the local part of a charge, and none of one that another node refused', async () => {
    const { limiter, recovery } = await startFragile(backend.target(), { policies });
    const consumeAll = (cost: number) =>
      Promise.all(members.map((who) => limiter.tryConsume('api', who, { cost })));
    await backend.server.nodes[0].freeze();
    await Promise.all(members.map((who) => limiter.peek('api', who)));
    const decisions = [await consumeAll(8), await consumeAll(5)];
    backend.server.nodes[0].thaw();
    expect(decisions).toMatchObject(
      [true, false].map((allowed) => members.map(() => ({ allowed }))),
    );
    expect(decisions[0].some(({ degraded }) => degraded)).toBe(true);
    await recovery();
    for (const who of members) {
      expect(await limiter.usage('api', who)).toMatchObject([{ used: 8 }, { used: 8 }]);
    }
  });
});
