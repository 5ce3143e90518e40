import * as root from 'nestjs-token-limiter';
import * as core from 'nestjs-token-limiter/core';
import { expect, it } from 'vitest';
import { fakeClock, startApp, startService } from '../support/app.js';
import { perMinute, routeWith } from '../support/controllers.js';

it('exports the core from the root too', () => {
  expect(Object.keys(core).toSorted()).toEqual(['allowedRequests', 'createLimiter']);
  expect({ ...root }).toMatchObject({ ...core });
});

it('leaves an undecorated route alone when the module has no options', async () => {
  const { get } = await startApp({ controllers: [routeWith()] });
  const { status, headers } = await get('/');
  expect([status, headers.ratelimit]).toEqual([200, undefined]);
});

it('takes a list of header styles', async () => {
  const options = { default: perMinute(3), headers: ['standard', 'legacy'] };
  const { get } = await startApp({ options, controllers: [routeWith()] });
  expect((await get('/')).headers).toMatchObject({
    ratelimit: expect.stringContaining(';a=2;'),
    'x-ratelimit-remaining': '2',
  });
});

it('decides 16 limits together, and charges none when the last refuses', async () => {
  const limits = Array.from({ length: 16 }, (_, n) => perMinute(16 - n, { name: `limit-${n}` }));
  const { limiter } = await startService({ policies: { p: limits } });
  expect((await limiter.tryConsume('p', 'alice', { cost: 2 })).allowed).toBe(false);
  expect((await limiter.consume('p', 'alice')).limits.map(({ remaining }) => remaining)).toEqual(
    limits.map(({ limit }) => limit - 1),
  );
});

it('frees a forgotten slot after an hour, and no sooner', async () => {
  const clock = fakeClock();
  const policies = { p: { concurrency: 1 } };
  const { limiter } = await startService({ policies, clock: clock.read });
  await limiter.reserve('p', 'alice');
  clock.now = 3_599_999;
  expect((await limiter.peek('p', 'alice')).allowed).toBe(false);
  clock.now++;
  expect((await limiter.peek('p', 'alice')).allowed).toBe(true);
});

it('keeps the estimate and extensions of a reservation that is never settled', async () => {
  const { limiter } = await startService({ policies: { p: perMinute(100) } });
  const reservation = await limiter.reserve('p', 'alice', { cost: 30 });
  await reservation.extend(20);
  expect((await limiter.peek('p', 'alice')).remaining).toBe(50);
});

it('gives a bucket that stayed far from full the whole of many staggered refunds', async () => {
  const clock = fakeClock();
  const policies = { p: { algorithm: 'token-bucket', limit: 1000, window: '1s' } };
  const { limiter } = await startService({ policies, clock: clock.read });
  await limiter.consume('p', 'alice', { cost: 500 });
  const reservations = [];
  for (; clock.now < 30; clock.now++) {
    reservations.push(await limiter.reserve('p', 'alice', { cost: 10 }));
  }
  clock.now = 100;
  for (const reservation of reservations) await reservation.cancel();
  expect((await limiter.peek('p', 'alice')).remaining).toBe(600);
});
