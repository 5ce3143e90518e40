import { Controller, Get } from '@nestjs/common';
import { MemoryStore, RateLimit } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { startApp, startService } from '../support/app.js';
import { leftIn, perMinute } from '../support/controllers.js';

describe('a named budget', () => {
  it.each([
    [{ name: 'other' }, 5],
    [{ algorithm: 'token-bucket' }, 5],
    [{ window: '2m' }, 5],
    [{ unit: 'output' }, 5],
    [{ key: 'user' }, 5],
    [{ window: '60s' }, 3],
    [{ limit: '5' }, 3],
    [{ blockFor: '1h' }, 3],
    [{ count: 'successes' }, 3],
  ])('with 2 of 5 used and changed by %j has %i left', async (change, remaining) => {
    const { factory } = await startService({ clock: () => 0 });
    const limit = perMinute(5, { name: 'fixed' });
    await factory.create('p', limit).consume('alice', { cost: 2 });
    expect(await factory.create('p', { ...limit, ...change }).peek('alice')).toMatchObject({
      remaining,
    });
  });
});

describe('an inline budget', () => {
  /** New classes each time, as another process would have. */
  const itemsAt = (path: string, limit: number) => {
    @Controller(path)
    class Items {
      @Get()
      @RateLimit(perMinute(limit, { name: 'items' }))
      list() {}
    }
    return Items;
  };

  it('is found again by an app with another amount and another order of controllers', async () => {
    const options = { store: new MemoryStore() };
    const before = await startApp({ options, controllers: [itemsAt('a', 5), itemsAt('b', 5)] });
    await before.get('/a');
    await before.get('/a');
    const after = await startApp({ options, controllers: [itemsAt('b', 20), itemsAt('a', 20)] });
    expect([leftIn(await after.get('/a')), leftIn(await after.get('/b'))]).toEqual([
      { items: 17 },
      { items: 19 },
    ]);
  });
});
