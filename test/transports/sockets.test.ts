import { type CanActivate, Inject, UseGuards } from '@nestjs/common';
import { MessageBody, SubscribeMessage, WebSocketGateway } from '@nestjs/websockets';
import {
  LimiterService,
  RateLimit,
  type Reservation,
  Reserved,
  TokenCost,
} from 'nestjs-token-limiter';
import { NEVER, startWith } from 'rxjs';
import { describe, expect, it } from 'vitest';
import { type AppSetup, fakeClock } from '../support/app.js';
import { gate, PATIENTLY } from './support/gate.js';
import { LIBRARIES, startSockets } from './support/sockets.js';

const PONG = { event: 'pong', data: 1 };
const perMinute = (limit: number, more = {}) => ({ limit, window: '1m', ...more }) as const;

function pinging(...policies: Parameters<typeof RateLimit>) {
  @WebSocketGateway()
  class Pings {
    handleConnection(client: any, request?: any) {
      const { authorization } = (client.handshake ?? request).headers;
      if (authorization) (client.data ?? client).user = { id: authorization };
    }

    @SubscribeMessage('ask')
    @RateLimit(...policies)
    ask() {
      return PONG;
    }

    @SubscribeMessage('free')
    free() {
      return PONG;
    }
  }
  return Pings;
}

describe.each(LIBRARIES)('on %s', (library) => {
  async function start(gateway: any, setup: AppSetup = {}) {
    const options = { clock: fakeClock().read, ...setup.options };
    const started = await startSockets(library, { ...setup, options, providers: [gateway] });
    /** Each of these is a socket of its own. */
    const eventsFor = async (header: string, values: string[]) => {
      const events = [];
      for (const value of values) {
        const socket = await started.connect({ headers: { [header]: value } });
        events.push((await socket.ask('ask')).event);
      }
      return events;
    };
    return { ...started, eventsFor };
  }

  it("refuses a user's second socket, and admits another user", async () => {
    const { eventsFor } = await start(pinging(perMinute(1, { key: 'user' })));
    expect(await eventsFor('authorization', ['ann', 'ann', 'bob'])).toEqual([
      'pong',
      'exception',
      'pong',
    ]);
  });

  it("finds a user on the upgrade request, and by the module's user option", async () => {
    @WebSocketGateway()
    class Pings {
      handleConnection(client: any, request = client.request) {
        request.user = { id: request.headers.authorization };
        client.account = { id: 'the same' };
      }

      @SubscribeMessage('ask') @RateLimit(perMinute(1, { key: 'user' })) ask() {
        return PONG;
      }
    }
    const eventsUnder = async (options: AppSetup['options']) =>
      (await start(Pings, { options })).eventsFor('authorization', ['ann', 'bob']);
    expect(await eventsUnder({})).toEqual(['pong', 'pong']);
    expect(await eventsUnder({ user: (socket) => socket.account })).toEqual(['pong', 'exception']);
  });

  it('names the refused message, and leaves the socket open', async () => {
    const { connect } = await start(pinging(perMinute(1)));
    const { ask } = await connect();
    await ask('ask');
    expect((await ask('ask')).data).toEqual({
      status: 'error',
      message: 'Rate limit exceeded. Try again in 60 s.',
      code: 'RATE_LIMITED',
      violated: ['ip-tokens-60s'],
      retryAfterMs: 60_000,
      cause: { pattern: 'ask' },
    });
    expect(await ask('free')).toEqual(PONG);
  });

  it('is left alone by default and always', async () => {
    const options = { default: perMinute(1), always: perMinute(1) };
    const { connect } = await start(pinging(perMinute(2)), { options });
    const { ask } = await connect();
    for (const event of ['free', 'free', 'ask', 'ask']) expect(await ask(event)).toEqual(PONG);
  });

  const FORWARDED = ['192.0.2.1', '192.0.2.2', '198.51.100.9, 192.0.2.1'];
  const trustingExpress = (app: any) => app.set('trust proxy', 'loopback');

  it.each<[string, AppSetup]>([
    ['the module on Express', { options: { trustProxy: 1 } }],
    ['the module on Fastify', { options: { trustProxy: ['127.0.0.1'] }, platform: 'fastify' }],
    ['Express', { configure: trustingExpress }],
    ['Fastify', { platform: 'fastify', fastify: { trustProxy: '127.0.0.1' } }],
  ])('follows the proxies trusted by %s', async (_name, setup) => {
    const { eventsFor, logs } = await start(pinging(perMinute(1)), setup);
    expect(await eventsFor('x-forwarded-for', FORWARDED)).toEqual(['pong', 'pong', 'exception']);
    expect(logs.warn).toEqual([]);
  });

  it.each<[string, AppSetup]>([
    ['Express', {}],
    ['Fastify', { platform: 'fastify' }],
    [
      'the module, whatever Express says',
      { options: { trustProxy: 0 }, configure: trustingExpress },
    ],
  ])('ignores a proxy that is not trusted by %s', async (_name, setup) => {
    const { eventsFor, logs } = await start(pinging(perMinute(1)), setup);
    expect(await eventsFor('x-forwarded-for', FORWARDED)).toEqual([
      'pong',
      'exception',
      'exception',
    ]);
    expect(logs.warn).toEqual([expect.stringContaining('trustProxy')]);
  });

  it("shows functions the handshake's address, headers and query", async () => {
    const seen: unknown[] = [];
    const { connect } = await start(
      pinging(({ ip, headers, query, body }) => {
        seen.push([ip, headers['x-plan'], query.room, body]);
        return [];
      }),
    );
    const { ask } = await connect({ path: '/?room=a%20b', headers: { 'x-plan': 'pro' } });
    await ask('ask', { size: 1 });
    expect(seen).toEqual([['127.0.0.1', 'pro', 'a b', { size: 1 }]]);
  });

  it('lets a gateway with no handler limit its connections through the service', async () => {
    const allowed: boolean[] = [];
    @WebSocketGateway()
    class Door {
      constructor(@Inject(LimiterService) private readonly limiter: LimiterService) {}

      async handleConnection(client: object) {
        allowed.push((await this.limiter.tryConsume('connections', client)).allowed);
      }
    }
    const options = { trustProxy: 1, policies: { connections: perMinute(1) } };
    const { connect } = await start(Door, { options });
    for (const address of FORWARDED) await connect({ headers: { 'x-forwarded-for': address } });
    await expect.poll(() => allowed, PATIENTLY).toEqual([true, true, false]);
  });

  it('gives each message of one socket its own reservation', async () => {
    const held = gate();
    @WebSocketGateway()
    class Chat {
      @SubscribeMessage('ask')
      @RateLimit('tokens')
      @TokenCost(40)
      async ask(@MessageBody() used: number, @Reserved() reservation: Reservation) {
        await held.wait();
        await reservation.settle(used);
        return PONG;
      }
    }
    const policies = { tokens: perMinute(100, { key: 'global' }) };
    const { connect, limiter } = await start(Chat, { options: { policies } });
    const { ask } = await connect();
    const answers = Promise.all([ask('ask', 5), ask('ask', 7)]);
    await expect.poll(() => held.arrived, PATIENTLY).toBe(2);
    held.open();
    await answers;
    expect((await limiter.peek('tokens')).remaining).toBe(88);
  });

  it('holds a slot for a stream until its socket closes', async () => {
    @WebSocketGateway()
    class Feed {
      @SubscribeMessage('ask')
      @RateLimit('slots')
      ask() {
        return NEVER.pipe(startWith(PONG));
      }
    }
    const policies = { slots: { key: 'global', concurrency: 1 } } as const;
    const { connect, limiter } = await start(Feed, { options: { policies } });
    const [first, second] = [await connect(), await connect()];
    expect(await first.ask('ask')).toEqual(PONG);
    expect((await second.ask('ask')).event).toBe('exception');
    first.close();
    await expect.poll(async () => (await limiter.peek('slots')).allowed, PATIENTLY).toBe(true);
    expect(await second.ask('ask')).toEqual(PONG);
  });

  it("counts an attempt that the app's guard turns away", async () => {
    let asked = 0;
    const deny: CanActivate = { canActivate: () => ++asked < 0 };
    const Pings = pinging(perMinute(1));
    UseGuards(deny)(Pings);
    const { connect } = await start(Pings);
    const { emit, received } = await connect();
    emit('ask', 1);
    emit('ask', 2);
    await expect.poll(() => received.filter(({ data }) => data.code), PATIENTLY).toHaveLength(1);
    expect(asked).toBe(1);
  });
});
