import { Controller, Injectable } from '@nestjs/common';
import { Query, ResolveField, Resolver } from '@nestjs/graphql';
import { EventPattern, MessagePattern } from '@nestjs/microservices';
import { SubscribeMessage, WebSocketGateway } from '@nestjs/websockets';
import { RateLimit, type Reservation, Reserved, TokenCost } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { startApp } from '../support/app.js';

const LIMIT = { key: 'global', limit: 1, window: '1m' } as const;

describe('a decorator that Nest would never run stops start-up', () => {
  const expectToStop = (provider: any, place: string) =>
    expect(startApp({ providers: [provider] }).then(() => 'started')).rejects.toThrow(
      `${place} would never run`,
    );

  it("on a service's method", async () => {
    @Injectable()
    class Mailer {
      @RateLimit(LIMIT) send() {}
    }
    await expectToStop(Mailer, 'Mailer.send');
  });

  it("on a service's class", async () => {
    @Injectable()
    @RateLimit(LIMIT)
    class Mailer {
      send() {}
    }
    await expectToStop(Mailer, 'Mailer');
  });

  it("on a gateway's handleConnection", async () => {
    @WebSocketGateway()
    class Door {
      @RateLimit(LIMIT) handleConnection() {}
    }
    await expectToStop(Door, 'Door.handleConnection');
  });

  it('on @SubscribeMessage outside a gateway', async () => {
    @Injectable()
    class Chat {
      @SubscribeMessage('say') @RateLimit(LIMIT) say() {}
    }
    await expectToStop(Chat, 'Chat.say');
  });

  it('on a message pattern outside a controller', async () => {
    @Injectable()
    class Jobs {
      @MessagePattern('job') @RateLimit(LIMIT) job() {}
    }
    await expectToStop(Jobs, 'Jobs.job');
  });

  it("on a resolver's helper", async () => {
    @Resolver('Book')
    class Books {
      @TokenCost(1) load() {}
    }
    await expectToStop(Books, 'Books.load');
  });

  it('on __resolveType, where Nest runs no guard', async () => {
    @Resolver('Media')
    class Media {
      @ResolveField() @RateLimit(LIMIT) __resolveType() {}
    }
    await expectToStop(Media, 'Media.__resolveType');
  });

  it('on a field resolver of no type', async () => {
    @Injectable()
    class Fields {
      @ResolveField() @RateLimit(LIMIT) title() {}
    }
    await expectToStop(Fields, 'Fields.title');
  });

  it('on a query in a controller', async () => {
    @Controller()
    class Books {
      @Query('books') books(@Reserved() _reservation: Reservation) {}
    }
    await expect(startApp({ controllers: [Books] })).rejects.toThrow('Books.books would never run');
  });

  it('on a gateway that a factory provides', async () => {
    @WebSocketGateway()
    class Chat {
      @SubscribeMessage('say') @RateLimit(LIMIT) say() {}
    }
    const providers = [{ provide: Chat, useFactory: () => new Chat() }];
    await expect(startApp({ providers })).rejects.toThrow(/Chat\.say.*List the class itself/);
  });
});

it.each([MessagePattern('job'), EventPattern('job')])(
  'a limit by address on a microservice stops start-up',
  async (pattern) => {
    @Controller()
    class Jobs {
      @pattern @RateLimit({ limit: 1, window: '1m' }) job() {}
    }
    await expect(startApp({ controllers: [Jobs] })).rejects.toThrow(
      /Jobs\.job .* has no address.*Set key/,
    );
  },
);
