import { expect, it } from 'vitest';
import { fakeClock, startService } from '../support/app.js';
import { seededRandom } from '../support/model.js';

it('keeps a window of tens of thousands of charges exact through refunds and mass expiry', async () => {
  const [limit, windowMs] = [10 ** 9, 70_000];
  const clock = fakeClock();
  const policies = { big: { limit, window: `${windowMs}ms` } };
  const { limiter } = await startService({ policies, clock: clock.read });
  const random = seededRandom(7);
  const charges = [];

  const expectExact = async () => {
    const live = charges.filter(({ time, amount }) => time > clock.now - windowMs && amount > 0);
    const used = live.reduce((sum, { amount }) => sum + amount, 0);
    const excess = 1 + random(Math.max(used, 1));
    let freed = 0;
    const freeing = live.find(({ amount }) => (freed += amount) >= excess);
    expect(await limiter.peek('big', 'key', { cost: limit - used + excess })).toMatchObject({
      remaining: limit - used,
      retryAfterMs: freeing ? freeing.time + windowMs - clock.now : Infinity,
      resetMs: freeing ? live.at(-1).time + windowMs - clock.now : 0,
    });
  };

  for (let round = 1; round <= 120_000; round++) {
    clock.now += round % 50_000 === 0 ? 55_000 : random(4) === 0 ? 0 : 1;
    const amount = 1 + random(50);
    charges.push({
      time: clock.now,
      amount,
      reservation: await limiter.reserve('big', 'key', { cost: amount }),
    });
    const charge =
      charges[charges.length - 1 - random(Math.min(charges.length, [3, 2000, 90_000][random(3)]))];
    if (charge.reservation && random(2) === 0) {
      charge.amount = random(2) * random(charge.amount);
      await charge.reservation.settle(charge.amount);
      charge.reservation = undefined;
    }
    if (round % 499 === 0 || round % 50_000 < 3) await expectExact();
  }
});
