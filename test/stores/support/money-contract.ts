import type { Policy, RateLimitOptions } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { fakeClock, startService } from '../../support/app.js';
import { ALGORITHMS } from '../../support/model.js';
import { MAX_LIMIT } from '../../support/workload/scales.js';

const HOUR_MS = 3_600_000;
const DAY_MS = 24 * HOUR_MS;
const at = Date.parse;

/** What every store must do with quotas, corrections by hand, bursts and endless limits. */
export function moneyContract(optionsOf: () => Promise<RateLimitOptions>) {
  const start = async (policy: Policy, time = '2027-03-10T12:00Z') => {
    const clock = fakeClock(at(time));
    const service = await startService({ ...(await optionsOf()), clock: clock.read });
    const limiter = service.factory.create('api', policy);
    const used = async (caller = 'ann') => (await limiter.usage(caller))[0].used;
    const alerts: number[] = [];
    service.limiter.events$.subscribe(
      (event) => event.type === 'alert' && alerts.push(event.share),
    );
    return { clock, factory: service.factory, limiter, used, alerts };
  };
  const quota = { key: 'user', limit: 100, name: 'plan' } as const;
  const monthly = { ...quota, period: 'month' } as const;
  const hourly = { ...quota, window: '1h' } as const;
  const dailyIn = (timeZone: string) => ({ ...quota, period: { every: 'day', timeZone } }) as const;

  describe('a quota', () => {
    it('tells the true wait, and starts afresh with the next period', async () => {
      const period = { every: 'month', timeZone: 'America/Havana' } as const;
      const { limiter, clock } = await start({ ...quota, period }, '2026-10-20T00:00Z');
      const end = at('2026-11-01T04:00Z');
      await limiter.consume('ann', { cost: 99 });
      expect(await limiter.tryConsume('ann', { cost: 2 })).toMatchObject({
        code: 'QUOTA_EXHAUSTED',
        retryAfterMs: end - clock.now,
        limits: [{ remaining: 1, resetMs: end - clock.now, windowMs: 31 * DAY_MS }],
      });
      expect(await limiter.peek('ann', { cost: 101 })).toMatchObject({ retryAfterMs: Infinity });
      clock.now = end - 1;
      expect(await limiter.tryConsume('ann', { cost: 2 })).toMatchObject({ retryAfterMs: 1 });
      clock.now = end;
      expect(await limiter.consume('ann', { cost: 2 })).toMatchObject({ remaining: 98 });
    });

    it('gives no extra budget to a caller who changes zone every hour', async () => {
      const { factory, clock } = await start(monthly, '2027-03-10T00:00Z');
      const spend = async (zone: string) =>
        (await factory.create('api', dailyIn(zone)).tryConsume('ann', { cost: 100 })).allowed;
      let admitted = 0;
      for (let hour = 0; hour < 48; hour++, clock.now += HOUR_MS) {
        // Where a day has just begun, and then as far west and east as there is.
        const west = ((hour + 11) % 24) - 11;
        const zones = [`Etc/GMT${west < 0 ? '' : '+'}${west}`, 'Etc/GMT+12', 'Etc/GMT-14'];
        if (await spend(zones[0])) admitted++;
        if (await spend(zones[1 + (hour % 2)])) admitted++;
      }
      // Those hours touch the 10th, the 11th and the 12th of March.
      expect(admitted).toBe(3);
    });

    it('remembers a later period with nothing in use, and tells the wait from a zone behind', async () => {
      const { factory, clock } = await start(monthly);
      const [west, east] = ['Etc/GMT+12', 'Etc/GMT-14'].map((zone) =>
        factory.create('api', dailyIn(zone)),
      );
      await west.consume('ann', { cost: 100 });
      await east.consume('ann');
      await east.refund('ann', { cost: 1 });
      await west.consume('ann', { cost: 100 });
      expect(await east.tryConsume('ann')).toMatchObject({ retryAfterMs: 22 * HOUR_MS });
      expect(await west.tryConsume('ann')).toMatchObject({
        retryAfterMs: 2 * DAY_MS,
        resetMs: 2 * DAY_MS,
      });
      clock.now += 2 * DAY_MS - 1;
      expect(await west.tryConsume('ann')).toMatchObject({ retryAfterMs: 1 });
      clock.now++;
      expect(await west.tryConsume('ann')).toMatchObject({ allowed: true });
    });

    it('starts afresh once at a new anchor, and not at one that is past', async () => {
      const { limiter, factory, clock } = await start(monthly);
      const from = (time: number) =>
        factory.create('api', { ...quota, period: { every: 'month', anchor: new Date(time) } });
      await limiter.consume('ann', { cost: 100 });
      expect(await from(clock.now - 1).tryConsume('ann')).toMatchObject({ allowed: false });

      const renewed = from(clock.now + 5000);
      expect(await renewed.tryConsume('ann')).toMatchObject({ retryAfterMs: 5000 });
      clock.now += 5000;
      await renewed.consume('ann', { cost: 100 });
      expect(await renewed.tryConsume('ann')).toMatchObject({ retryAfterMs: 31 * DAY_MS });
    });

    it('lasts a lifetime, and is topped up by a higher limit', async () => {
      const prepaid = { ...quota, period: 'lifetime', blockFor: '1m' } as const;
      const { limiter, factory, clock } = await start(prepaid);
      expect(await limiter.consume('ann', { cost: 100 })).toMatchObject({ resetMs: Infinity });
      clock.now += 36_500 * DAY_MS;
      expect(await limiter.tryConsume('ann')).toMatchObject({ retryAfterMs: Infinity });

      const toppedUp = factory.create('api', { ...prepaid, limit: 150 });
      expect(await toppedUp.tryConsume('ann')).toMatchObject({ retryAfterMs: 60_000 });
      clock.now += 60_000;
      expect(await toppedUp.consume('ann')).toMatchObject({ remaining: 49 });
    });

    it('alerts once in a period for each share and limit, whatever is refunded', async () => {
      const plan = { ...monthly, alertAt: [0.5, 0.8] };
      const { limiter, factory, clock, alerts } = await start(plan);
      await limiter.consume('ann', { cost: 49 });
      await Promise.all([limiter.consume('ann'), limiter.consume('ann')]);
      await limiter.refund('ann', { cost: 51 });
      await limiter.recordUsage('ann', { cost: 80 });
      expect(alerts).toEqual([0.5, 0.8]);
      await factory.create('api', { ...plan, limit: 150 }).consume('ann');
      clock.now += 31 * DAY_MS;
      await limiter.consume('ann', { cost: 50 });
      expect(alerts).toEqual([0.5, 0.8, 0.5, 0.5]);
    });
  });

  const KINDS = [
    ...ALGORITHMS.map((algorithm) => [algorithm, { ...hourly, algorithm }] as const),
    ['quota', monthly] as const,
  ];

  describe.each(KINDS)('corrections on a %s', (_, limit) => {
    it('record past the limit and a block, and refund at most what is used', async () => {
      const { limiter, used } = await start(limit);
      await limiter.block('ann', '1m', { only: ['plan'] });
      await limiter.recordUsage('ann', { cost: 130 });
      await limiter.refund('ann', { cost: 20 });
      expect(await limiter.usage('ann')).toMatchObject([
        { used: 110, remaining: 0, blockedMs: 60_000 },
      ]);
      await limiter.refund('ann', { cost: 500 });
      await limiter.recordUsage('ann', { cost: 7 });
      expect(await used()).toBe(7);
    });

    // A refund leaves a quota's holds alone.
    it.skipIf(limit === monthly)(
      'do not let an open reservation give the same tokens back again',
      async () => {
        const { limiter, used } = await start(limit);
        const held = await limiter.reserve('ann', { cost: 100 });
        await limiter.refund('ann', { cost: 60 });
        const later = await limiter.reserve('ann', { cost: 50 });
        await held.cancel();
        expect(await used()).toBe(50);
        await later.settle(5);
        expect(await used()).toBe(5);
      },
    );

    it('leave an open reservation its settle', async () => {
      const { limiter, clock, used } = await start(limit);
      await limiter.consume('ann', { cost: 50 });
      clock.now++;
      const held = await limiter.reserve('ann', { cost: 40 });
      await limiter.refund('ann', { cost: 50 });
      await held.settle(10);
      expect(await used()).toBe(10);
    });

    it('leave alone a window or period that has moved past the charge', async () => {
      const { limiter, clock, used } = await start(limit);
      const chargedAt = new Date(clock.now);
      clock.now += 31 * DAY_MS;
      await limiter.consume('ann', { cost: 50 });
      await limiter.refund('ann', { cost: 20, chargedAt });
      await limiter.refund('ann', { cost: 5, chargedAt: new Date(clock.now) });
      expect(await used()).toBe(45);
    });
  });

  it('refunds the oldest charges of a sliding window first', async () => {
    const { limiter, clock, used } = await start(hourly);
    await Promise.all(Array.from({ length: 50 }, () => (clock.now++, limiter.consume('ann'))));
    clock.now += 1000;
    await limiter.consume('ann', { cost: 30 });
    await limiter.refund('ann', { cost: 60 });
    clock.now += HOUR_MS - 1;
    expect(await used()).toBe(20);
  });

  it('applies an id once in 7 days, for its method and caller, on all keys', async () => {
    const { limiter, clock } = await start([
      { ...quota, period: 'lifetime' },
      { ...quota, period: 'year', name: 'year' },
      { ...quota, period: 'lifetime', name: 'team', key: () => 'acme' },
    ]);
    const job = { cost: 10, id: 'job' };
    const record = (id = 'ann') => limiter.recordUsage({ user: { id } }, job);
    expect(await Promise.all([record(), record(), record('bob')])).toEqual([true, false, true]);
    expect(await limiter.refund({ user: { id: 'ann' } }, { ...job, cost: 1 })).toBe(true);
    clock.now += 7 * DAY_MS - 1;
    expect(await record()).toBe(false);
    expect(await limiter.usage({ user: { id: 'ann' } })).toMatchObject(
      [9, 9, 19].map((used) => ({ used })),
    );
    clock.now++;
    expect(await record()).toBe(true);
  });

  it('holds a burst in a bucket, and refills it at the limit', async () => {
    const bucket = { ...hourly, algorithm: 'token-bucket', limit: 10, burst: 100 } as const;
    const { limiter, clock } = await start(bucket);
    expect(await limiter.consume('ann', { cost: 100 })).toMatchObject({ resetMs: 10 * HOUR_MS });
    expect(await limiter.peek('ann', { cost: 20 })).toMatchObject({ retryAfterMs: 2 * HOUR_MS });
    const chargedAt = new Date(clock.now);
    clock.now += 2 * HOUR_MS;
    await limiter.refund('ann', { cost: 30, chargedAt });
    expect(await limiter.peek('ann')).toMatchObject({ remaining: 50 });
  });

  it.each(KINDS)('counts a %s with no limit, up to an exact sum', async (_, limit) => {
    const { limiter, used } = await start({ ...limit, limit: Infinity });
    await limiter.consume('ann', { cost: MAX_LIMIT });
    await (await limiter.reserve('ann', { cost: MAX_LIMIT })).settle(2);
    expect(await used()).toBe(MAX_LIMIT + 2);
    for (let call = 0; call < 5; call++) await limiter.consume('ann', { cost: MAX_LIMIT });
    expect(await used()).toBe(4e15);
  });
}
