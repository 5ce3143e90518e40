import { type ArgumentsHost, Catch, Controller, Get } from '@nestjs/common';
import { APP_FILTER } from '@nestjs/core';
import { EventPattern, MessagePattern, Payload } from '@nestjs/microservices';
import {
  RateLimit,
  RateLimitException,
  type Reservation,
  Reserved,
  TokenCost,
} from 'nestjs-token-limiter';
import { firstValueFrom, lastValueFrom, of, toArray } from 'rxjs';
import { describe, expect, it } from 'vitest';
import { statuses } from '../support/app.js';
import { gate, PATIENTLY } from './support/gate.js';
import { HOSTINGS, startMicroservice } from './support/microservices.js';
import { hasRedis } from './support/redis.js';

const perMinute = (limit: number, more = {}) =>
  ({ key: 'global', limit, window: '1m', ...more }) as const;

for (const kind of ['TCP', 'Redis'] as const) {
  describe.skipIf(kind === 'Redis' && !hasRedis).each(HOSTINGS)(`on ${kind}, %s`, (hosting) => {
    const start = (controller: any, options = {}) =>
      startMicroservice(kind, hosting, { controllers: [controller], options });

    it('handles every message of an undecorated handler under default and always', async () => {
      const handled: number[] = [];
      @Controller()
      class Queue {
        @EventPattern('job') job(@Payload() id: number) {
          handled.push(id);
        }
        @MessagePattern('echo') echo(@Payload() id: number) {
          return id;
        }
      }
      const one = { limit: 1, window: '1m' };
      const { client } = await start(Queue, { default: one, always: one });
      for (const id of [1, 2, 3]) {
        client.emit('job', id);
        expect(await firstValueFrom(client.send('echo', id))).toBe(id);
      }
      await expect.poll(() => handled, PATIENTLY).toEqual([1, 2, 3]);
    });

    it('drops a refused event, and reports it', async () => {
      const handled: string[] = [];
      @Controller()
      class Queue {
        @EventPattern('job')
        @RateLimit(perMinute(1, { key: ({ body }: any) => body.tenant }))
        job(@Payload('id') id: string) {
          handled.push(id);
        }
      }
      const { client, limiter, logs } = await start(Queue);
      const dropped: unknown[] = [];
      limiter.events$.subscribe(
        (event) => event.type === 'refused' && dropped.push(event.request?.body.id),
      );
      for (const id of ['a1', 'a2', 'a3', 'b1']) client.emit('job', { id, tenant: id[0] });
      await expect
        .poll(() => [handled, dropped], PATIENTLY)
        .toEqual([
          ['a1', 'b1'],
          ['a2', 'a3'],
        ]);
      expect(logs.warn).toEqual([expect.stringMatching(/Queue\.job .* dropped \(RATE_LIMITED/)]);
    });

    it('keeps apart the slots and reservations of two handlers of one event', async () => {
      const held = gate();
      @Controller()
      class Queue {
        @EventPattern('job')
        @RateLimit('quick', 'slots')
        @TokenCost(40)
        quick(@Reserved() reservation: Reservation) {
          return reservation.settle(5);
        }

        @EventPattern('job')
        @RateLimit('slow', 'slots')
        @TokenCost({ estimate: 40, actual: () => 7 })
        slow() {
          return held.wait();
        }
      }
      const slots = { key: 'global', concurrency: 2 };
      const { client, limiter } = await start(Queue, {
        policies: { quick: perMinute(100), slow: perMinute(100), slots },
      });
      const left = () =>
        Promise.all(
          ['quick', 'slow', 'slots'].map(async (name) => (await limiter.peek(name)).remaining),
        );
      client.emit('job', {});
      await expect.poll(left, PATIENTLY).toEqual([95, 60, 1]);
      held.open();
      await expect.poll(left, PATIENTLY).toEqual([95, 93, 2]);
    });

    it('settles a stream of replies by the last', async () => {
      @Controller()
      class Feed {
        @MessagePattern('feed')
        @RateLimit('tokens')
        @TokenCost({ estimate: 40, actual: (used) => used })
        feed() {
          return of(1, 2, 3);
        }
      }
      const { client, limiter } = await start(Feed, { policies: { tokens: perMinute(100) } });
      expect(await lastValueFrom(client.send('feed', {}).pipe(toArray()))).toEqual([1, 2, 3]);
      expect((await limiter.peek('tokens')).remaining).toBe(97);
    });

    it('takes no user from the payload', async () => {
      @Controller()
      class Jobs {
        @MessagePattern('job') @RateLimit(perMinute(1, { key: 'user' })) job() {
          return 1;
        }
      }
      const { client } = await start(Jobs);
      const send = (id: string) =>
        firstValueFrom(client.send('job', { user: { id }, metadata: { user: { id } } }));
      await send('ann');
      await expect(send('bob')).rejects.toMatchObject({ status: 'error', code: 'RATE_LIMITED' });
    });
  });
}

it("leaves the HTTP refusals of a hybrid app's mixed controller to its global filter", async () => {
  @Catch(RateLimitException)
  class Teapot {
    catch(_exception: unknown, host: ArgumentsHost) {
      host.switchToHttp().getResponse().sendStatus(418);
    }
  }
  @Controller()
  @RateLimit(perMinute(1))
  class Mixed {
    @Get() route() {}
    @MessagePattern('job') job() {
      return 1;
    }
  }
  const { client, get }: any = await startMicroservice('TCP', 'hybrid', {
    controllers: [Mixed],
    providers: [{ provide: APP_FILTER, useClass: Teapot }],
  });
  await firstValueFrom(client.send('job', {}));
  await expect(firstValueFrom(client.send('job', {}))).rejects.toMatchObject({
    code: 'RATE_LIMITED',
  });
  expect(await statuses(2, () => get('/'))).toEqual([200, 418]);
});
