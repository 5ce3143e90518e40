import type { ChargeEvent, Policy, RateLimitOptions } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { fakeClock, startService } from '../../support/app.js';

const HOUR_MS = 3_600_000;
const DAY_MS = 24 * HOUR_MS;
const MARCH = Date.UTC(2027, 2);
const APRIL = Date.UTC(2027, 3);

const monthly = { key: 'user', limit: 100, name: 'plan', period: 'month' } as const;

/** What every store must do with holds. Two apps share the store, as two processes would. */
export function holdsContract(optionsOf: () => Promise<RateLimitOptions>) {
  async function start(policy: Policy = monthly) {
    const clock = fakeClock(MARCH);
    const options = { ...(await optionsOf()), clock: clock.read };
    const charges: ChargeEvent[] = [];
    const alerts: number[] = [];
    const startOne = async () => {
      const { factory, limiter } = await startService(options);
      limiter.charges$.subscribe((charge) => charges.push(charge));
      limiter.events$.subscribe((event) => event.type === 'alert' && alerts.push(event.used));
      return factory;
    };
    const factory = await startOne();
    const [one, other] = [factory, await startOne()].map((each) => each.create('api', policy));
    const usage = async (caller: unknown = 'ann') =>
      (await other.usage(caller as string)).map(({ used, held }) => [used, held]);
    return { clock, factory, one, other, usage, charges, alerts };
  }

  describe('a hold', () => {
    it('keeps calls out for a second at a time, where use keeps them out for the period', async () => {
      const { one, other, usage } = await start();
      await one.consume('ann', { cost: 30 });
      const reservation = await one.reserve('ann', { cost: 60 });
      expect(await usage()).toEqual([[90, 60]]);
      expect(await other.tryConsume('ann', { cost: 70 })).toMatchObject({
        code: 'RATE_LIMITED',
        retryAfterMs: 1000,
        remaining: 10,
        resetMs: APRIL - MARCH,
      });
      expect(await other.tryConsume('ann', { cost: 71 })).toMatchObject({
        code: 'QUOTA_EXHAUSTED',
        retryAfterMs: APRIL - MARCH,
      });
      await reservation.extend(10);
      await reservation.settle(5);
      expect(await usage()).toEqual([[35, 0]]);
    });

    it('carries over the end of a period, and its settle counts in the new one', async () => {
      const { one, clock, usage, charges } = await start();
      clock.now = APRIL - 1;
      await one.consume('ann', { cost: 10 });
      const [cancelled, overrun] = [
        await one.reserve('ann'),
        await one.reserve('ann', { cost: 40 }),
      ];
      clock.now = APRIL + 5;
      expect(await usage()).toEqual([[41, 41]]);
      await Promise.all([cancelled.cancel(), overrun.settle(45)]);
      expect(await usage()).toEqual([[45, 0]]);
      expect(charges.map(({ time, cost }) => [+time, cost.tokens])).toEqual([
        [APRIL - 1, 10],
        [APRIL + 5, 45],
      ]);
    });

    it('is left alone by reset and refund, and starts no block', async () => {
      const { one, other, usage } = await start({ ...monthly, blockFor: '1h' });
      await one.consume('ann', { cost: 20 });
      const reservation = await one.reserve('ann', { cost: 80 });
      expect(await other.tryConsume('ann')).toMatchObject({ retryAfterMs: 1000 });
      await other.refund('ann', { cost: 50 });
      expect(await usage()).toEqual([[80, 80]]);
      await other.consume('ann', { cost: 15 });
      await other.reset('ann', { only: ['plan'] });
      expect(await usage()).toEqual([[80, 80]]);
      await reservation.settle(7);
      expect(await usage()).toEqual([[7, 0]]);
    });

    it('sets off no alert, and lets the alert come at its share of the use', async () => {
      const { one, other, alerts } = await start({ ...monthly, limit: 1000, alertAt: [0.8] });
      const open = await Promise.all(
        Array.from({ length: 20 }, () => one.reserve('ann', { cost: 45 })),
      );
      await (await other.reserve('ann', { cost: 45 })).settle(20);
      for (const reservation of open.slice(1)) await reservation.settle(41);
      expect(alerts).toEqual([]);
      await open[0].settle(1);
      expect(alerts).toEqual([800]);
    });

    it('is settled even if it has lapsed, and then frees nobody else’s', async () => {
      const { one, other, clock, usage } = await start();
      const stalled = await one.reserve('ann', { cost: 40 });
      clock.now += 61_000;
      await other.reserve('ann', { cost: 25 });
      await stalled.settle(30);
      expect(await usage()).toEqual([[55, 25]]);
    });

    it('is given back, with the use of a plain charge, when a limit on another key refuses', async () => {
      const shared = { key: 'global', limit: 5, window: '1h', name: 'all' } as const;
      const { one, usage } = await start([monthly, shared]);
      expect(await one.tryConsume('ann', { cost: 6 })).toMatchObject({ allowed: false });
      for (const more of [{}, { id: 'job', holdFor: '1h' }]) {
        await expect(one.reserve('ann', { cost: 6, ...more })).rejects.toMatchObject({
          decision: { limits: [{ allowed: true, remaining: 100 }, { allowed: false }] },
        });
      }
      expect(await usage()).toEqual([
        [0, 0],
        [0, 0],
      ]);
    });
  });

  describe('work with an id', () => {
    const video = { cost: 40, id: 'video-7', holdFor: '2h' };

    it('is settled by another process, once, and each repeat is told as the first', async () => {
      const { one, other, clock, usage, charges } = await start();
      const reservation = await one.reserve('ann', video);
      clock.now += HOUR_MS;
      expect(await usage()).toEqual([[40, 40]]);
      const settles = [25, 26].map((cost) => other.settle('ann', { cost, id: video.id }));
      expect(await Promise.all(settles)).toEqual([true, false]);
      clock.now += 7 * DAY_MS - 1;
      await reservation.settle(27);
      expect(await usage()).toEqual([[25, 0]]);
      const first = { id: charges[0].id, time: new Date(MARCH + HOUR_MS), cost: { tokens: 25 } };
      expect(charges).toMatchObject([first, first, first]);
      clock.now++;
      expect(await other.settle('ann', { cost: 1, id: video.id })).toBe(true);
    });

    it('lapses on time and costs nothing, but a late settle still charges', async () => {
      const { one, other, clock, usage, charges } = await start();
      await one.reserve('ann', video);
      clock.now += 2 * HOUR_MS - 1;
      expect(await usage()).toEqual([[40, 40]]);
      clock.now++;
      expect([await usage(), charges]).toEqual([[[0, 0]], []]);
      expect(await other.settle('ann', { cost: 33, id: video.id })).toBe(true);
      expect(await usage()).toEqual([[33, 0]]);
    });

    it('counts as use to a call that it keeps out', async () => {
      const { one, other } = await start();
      await one.reserve('ann', video);
      await one.reserve('ann', { cost: 10 });
      expect(await other.peek('ann', { cost: 60 })).toMatchObject({ code: 'RATE_LIMITED' });
      expect(await other.peek('ann', { cost: 61 })).toMatchObject({
        code: 'QUOTA_EXHAUSTED',
        retryAfterMs: APRIL - MARCH,
      });
    });

    it('is kept apart from a lease that ends at the same time', async () => {
      const { one, other } = await start();
      await one.reserve('ann', { cost: 10 });
      await one.reserve('ann', { cost: 60, id: 'job', holdFor: '45s' });
      expect(await other.tryConsume('ann', { cost: 40 })).toMatchObject({ code: 'RATE_LIMITED' });
      expect(await other.tryConsume('ann', { cost: 41 })).toMatchObject({
        code: 'QUOTA_EXHAUSTED',
      });
    });

    it('is held once however often it is reserved, and anew after a cancel or a lapse', async () => {
      const { one, other, clock, usage, charges } = await start();
      const whole = { ...video, cost: 100 };
      await Promise.all([one.reserve('ann', whole), other.reserve('ann', whole)]);
      await other.reserve('bob', video);
      expect([await usage(), await usage('bob')]).toEqual([[[100, 100]], [[40, 40]]]);
      expect(await other.settle('ann', { cost: { tokens: 0 }, id: video.id })).toBe(true);
      expect(await usage()).toEqual([[0, 0]]);
      await (await one.reserve('ann', video)).cancel();
      await one.reserve('ann', { ...video, cost: 7 });
      clock.now += 2 * HOUR_MS;
      await one.reserve('ann', { ...video, cost: 9 });
      expect([await usage(), charges]).toEqual([[[9, 9]], []]);
    });

    it('cannot be reserved once it is settled, and that charges no limit and blocks none', async () => {
      const rate = { key: 'user', limit: 500, window: '1h', name: 'rate' } as const;
      const { one, other, usage } = await start([{ ...monthly, blockFor: '1h' }, rate]);
      await (await one.reserve('ann', video)).settle(90);
      const error = await other.reserve('ann', video).catch((reason) => reason);
      expect([error.message, error.status]).toEqual([
        expect.stringContaining('settled'),
        undefined,
      ]);
      expect(await other.usage('ann')).toMatchObject([{ blockedMs: 0 }, {}]);
      expect(await usage()).toEqual([
        [90, 0],
        [90, 0],
      ]);
    });

    it('leaves windows at the estimate, counts one request, and takes no slot', async () => {
      const { one, other, usage } = await start([
        monthly,
        { ...monthly, name: 'videos', unit: 'requests' },
        { key: 'user', limit: 500, window: '1h' },
        { key: 'user', concurrency: 1 },
      ]);
      await one.reserve('ann', video);
      expect((await usage()).flat()).toEqual([40, 40, 1, 1, 40, 0, 0, 0]);
      await other.settle('ann', { cost: 25, id: video.id });
      expect((await usage()).flat()).toEqual([25, 0, 1, 0, 40, 0, 0, 0]);
      await one.reserve('ann');
      await expect(other.reserve('ann', { ...video, id: 8 })).rejects.toMatchObject({
        status: 429,
      });
    });

    it('takes an extension as an ordinary hold, which its settle releases', async () => {
      const { one, other, usage } = await start();
      const reservation = await one.reserve('ann', video);
      await reservation.extend(60);
      expect(await other.peek('ann')).toMatchObject({ code: 'RATE_LIMITED', remaining: 0 });
      await reservation.settle(70);
      expect(await usage()).toEqual([[70, 0]]);
    });

    it('is found after a change to yearly billing', async () => {
      const { one, factory } = await start();
      const yearly = factory.create('api', { ...monthly, period: 'year' });
      await one.reserve('ann', video);
      expect(await yearly.usage('ann')).toMatchObject([{ held: 40 }]);
      await yearly.settle('ann', { cost: 25, id: video.id });
      expect(await one.settle('ann', { cost: 25, id: video.id })).toBe(false);
      expect(await yearly.usage('ann')).toMatchObject([{ used: 25, held: 0 }]);
    });

    it('lapses up to an eighth later on a busy key, and never sooner', async () => {
      const { one, clock, usage } = await start({ ...monthly, limit: Infinity });
      const lengths = Array.from({ length: 40 }, (_, at) => Math.round(1000 * 1.37 ** at));
      await Promise.all(
        lengths.map((ms, id) => one.reserve('ann', { cost: 2 ** id, id, holdFor: `${ms}ms` })),
      );
      const isHeld = async (id: number, afterMs: number) => {
        clock.now = MARCH + afterMs;
        return Math.floor((await usage())[0][1] / 2 ** id) % 2 === 1;
      };
      let late = 0;
      for (const [id, ms] of lengths.entries()) {
        expect(await isHeld(id, ms - 1)).toBe(true);
        if (await isHeld(id, ms)) late++;
        expect(await isHeld(id, Math.floor(ms * 1.125))).toBe(false);
      }
      expect(late).toBe(24);
    });
  });
}
