import { EventEmitter, once } from 'node:events';
import { Controller, Get, UseGuards } from '@nestjs/common';
import { RateLimit } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { PLATFORMS, startApp, statuses } from '../support/app.js';
import { as, leftIn, perMinute, routeWith, TokenGuard } from '../support/controllers.js';

/** Lets everybody in, and takes the user from the query, if it has one. */
const optionalUser = {
  canActivate(context) {
    const request = context.switchToHttp().getRequest();
    if (request.query.user) request.user = JSON.parse(request.query.user);
    return true;
  },
};
const withUser = (user: object) => `/?user=${encodeURIComponent(JSON.stringify(user))}`;

describe.each(PLATFORMS)('on %s', (platform) => {
  const start = (decorators, options = {}) =>
    startApp({ platform, options, controllers: [routeWith(...decorators)] });
  const perUser = RateLimit(perMinute(1, { key: 'user' }));

  it('finds the user when @UseGuards is applied after @RateLimit', async () => {
    const { get } = await start([perUser, UseGuards(TokenGuard)]);
    expect(await statuses(3, (n) => get('/', as(n < 2 ? 'alice' : 'bob')))).toEqual([
      200, 429, 200,
    ]);
  });

  it('keys a caller with no user by address, apart from a user with that id', async () => {
    const { get } = await start([perUser, UseGuards(optionalUser)]);
    const paths = [withUser({ id: '127.0.0.1' }), '/', '/'];
    expect(await statuses(3, (n) => get(paths[n]))).toEqual([200, 200, 429]);
  });

  it('fails a request whose user has no id, and logs the fix but not the user', async () => {
    const { get, logs } = await start([perUser, UseGuards(optionalUser)]);
    expect((await get(withUser({ apiKey: 'sk-secret' }))).status).toBe(500);
    expect(logs.error).toEqual([expect.stringContaining('Give a key function')]);
    expect(logs.error[0]).not.toContain('sk-secret');
  });

  it('holds no slot for a stranger whom a guard is still checking', async () => {
    const gate = new EventEmitter();
    const slowForStrangers = {
      canActivate: (context) =>
        !!context.switchToHttp().getRequest().headers.authorization ||
        (gate.emit('reached'), once(gate, 'open').then(() => false)),
    };
    const { get } = await start([RateLimit({ concurrency: 1 }), UseGuards(slowForStrangers)]);
    const reached = once(gate, 'reached');
    const stranger = get('/');
    await reached;
    expect((await get('/', as('alice'))).status).toBe(200);
    gate.emit('open');
    expect((await stranger).status).toBe(403);
  });

  it('drops what a function throws early, once it has reached for the user', async () => {
    const key = (request) => {
      try {
        return request.user.id;
      } catch (cause) {
        throw new Error('Nobody is signed in', { cause });
      }
    };
    const { get } = await start([RateLimit(perMinute(1, { key })), UseGuards(TokenGuard)]);
    const callers = [{}, as('alice'), as('alice'), as('bob')];
    expect(await statuses(4, (n) => get('/', callers[n]))).toEqual([401, 200, 429, 200]);
  });

  it('limits by always the strangers that a late limit never sees', async () => {
    const { get } = await start([perUser, UseGuards(TokenGuard)], { always: perMinute(2) });
    expect(await statuses(3, () => get('/'))).toEqual([401, 401, 429]);
  });

  it('lifts only the late limit whose skip says so', async () => {
    const skip = ({ user }) => user.id === 'admin';
    const { get } = await start([
      RateLimit({ concurrency: 0, skip }, perMinute(5, { key: 'user' })),
      UseGuards(TokenGuard),
    ]);
    expect((await get('/', as('alice'))).body.violated).toEqual(['ip-concurrency']);
    const admitted = await get('/', as('admin'));
    expect([admitted.status, leftIn(admitted)]).toEqual([200, { 'user-tokens-60s': 4 }]);
  });

  it('keeps before the guards async functions that read only the route’s parameters', async () => {
    @Controller()
    class Tenants {
      @Get(':tenant')
      @UseGuards(TokenGuard)
      @RateLimit(
        perMinute(async ({ params }) => (params.tenant === 'big' ? '2' : '1'), {
          key: async ({ params }) => params.tenant,
        }),
      )
      get() {}
    }
    const { get } = await startApp({ platform, controllers: [Tenants] });
    expect(await statuses(2, () => get('/small'))).toEqual([401, 429]);
    expect(await statuses(3, () => get('/big'))).toEqual([401, 401, 429]);
  });
});
