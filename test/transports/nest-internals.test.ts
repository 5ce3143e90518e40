import {
  Catch,
  Controller,
  Get,
  HttpCode,
  mixin,
  Post,
  RequestMethod,
  UseFilters,
  UseGuards,
  UseInterceptors,
  Version,
} from '@nestjs/common';
import { ObjectType, Query, ResolveField, ResolveReference, Resolver } from '@nestjs/graphql';
import { EventPattern, GrpcMethod, MessagePattern } from '@nestjs/microservices';
import { ApiResponse } from '@nestjs/swagger';
import { SubscribeMessage, WebSocketGateway, WebSocketServer } from '@nestjs/websockets';
import { RateLimit } from 'nestjs-token-limiter';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import { EarlyGuard } from '../../lib/nest/guards.js';
import { lastingNameOf, NEST } from '../../lib/nest/internals/framework.js';
import { PLATFORMS, startApp } from '../support/app.js';
import { startGraphql } from './support/graphql.js';
import { NEST_MAJOR } from './support/version.js';

const SWAGGER_PLUGIN_CONSTANTS =
  '../../node_modules/@nestjs/swagger/dist/plugin/plugin-constants.js';
const BY_USER = { key: 'user', limit: 1, window: '1m' } as const;

/** From here on, Nest's real decorators write that metadata under another key. */
function rename(key: string) {
  const define = Reflect.defineMetadata as (...args: unknown[]) => void;
  const spy = vi
    .spyOn(Reflect, 'defineMetadata')
    .mockImplementation((each, ...rest) => define(each === key ? 'renamed' : each, ...rest));
  onTestFinished(() => spy.mockRestore());
}

describe('start-up stops if Nest renames', () => {
  it.each([
    [NEST.rpcHandler, () => [Controller(), MessagePattern('job')], 'controllers'],
    [NEST.gateway, () => [WebSocketGateway(), SubscribeMessage('job')], 'providers'],
    [NEST.wsHandler, () => [WebSocketGateway(), SubscribeMessage('job')], 'providers'],
    [NEST.resolverType, () => [Resolver(), Query('job')], 'providers'],
  ] as const)('%s', async (key, decorators, list) => {
    rename(key);
    const [asClass, asHandler] = decorators() as [ClassDecorator, MethodDecorator];
    @asClass
    class Jobs {
      @asHandler @RateLimit(BY_USER) job() {}
    }
    await expect(startApp({ [list]: [Jobs] })).rejects.toThrow('Jobs.job would never run');
  });
});

it.each(PLATFORMS)('a late limit that finds no request admits nobody, on %s', async (platform) => {
  const handler = vi.fn();
  @Controller()
  class Chat {
    @Get() @RateLimit(BY_USER) get() {
      handler();
    }
  }
  // As if each guard were given an execution context of its own.
  // oxlint-disable-next-line typescript/unbound-method
  const { begin } = EarlyGuard.prototype;
  const spy = vi.spyOn(EarlyGuard.prototype, 'begin').mockImplementation(function (
    this: EarlyGuard,
    context,
  ) {
    return begin.call(this, Object.create(context));
  });
  onTestFinished(() => spy.mockRestore());
  const { get, logs } = await startApp({ platform, controllers: [Chat] });
  expect((await get('/')).status).toBe(500);
  expect(handler).not.toHaveBeenCalled();
  expect(logs.error).toEqual([expect.stringContaining('the request that its first guard saw')]);
});

describe("Nest's decorators write the keys that are read", () => {
  const read = (key: keyof typeof NEST, target: object) => Reflect.getMetadata(NEST[key], target);
  const methodOf = (type: Function, name: string) => type.prototype[name];

  const enhancer = { canActivate: () => true, intercept: () => ({}) as never, catch() {} };
  it.each([
    ['guards', UseGuards(enhancer), [enhancer]],
    ['interceptors', UseInterceptors(enhancer), [enhancer]],
    ['filters', UseFilters(enhancer), [enhancer]],
    ['httpMethod', Post(), RequestMethod.POST],
    ['path', Post('chat'), 'chat'],
    ['httpCode', HttpCode(202), 202],
    ['version', Version('2'), '2'],
  ] as const)('@nestjs/common, for %s', (key, decorator, value) => {
    class Routes {
      @decorator post() {}
    }
    expect(read(key, methodOf(Routes, 'post'))).toEqual(value);
  });

  it('@nestjs/common, on a class', () => {
    @Controller({ host: 'example.test' })
    @Catch(RangeError)
    class Routes {}
    expect(read('host', Routes)).toBe('example.test');
    expect(read('caughtExceptions', Routes)).toEqual([RangeError]);
    expect(lastingNameOf(mixin(class {}))).toBe('Mixin');
  });

  it.each([
    [MessagePattern('job'), 'job'],
    [EventPattern('job'), 'job'],
    [GrpcMethod('Work', 'Call'), expect.objectContaining({ service: 'Work', rpc: 'Call' })],
  ])('@nestjs/microservices (%#)', (decorator, pattern) => {
    class Jobs {
      @decorator job() {}
    }
    expect(read('rpcHandler', methodOf(Jobs, 'job'))).toBeDefined();
    expect(read('rpcPattern', methodOf(Jobs, 'job'))).toEqual([pattern]);
  });

  it('@nestjs/websockets', () => {
    @WebSocketGateway({ namespace: 'chat' })
    class Chat {
      @WebSocketServer() server: unknown;
      @SubscribeMessage('say') say() {}
    }
    expect(read('gateway', Chat)).toBe(true);
    expect(read('gatewayOptions', Chat)).toEqual({ namespace: 'chat' });
    expect(Reflect.getMetadata(NEST.gatewayServer, Chat.prototype, 'server')).toBe(true);
    expect(read('wsHandler', methodOf(Chat, 'say'))).toBe(true);
    expect(read('wsMessage', methodOf(Chat, 'say'))).toBe('say');
  });

  it('@nestjs/graphql', async () => {
    @Resolver('Book')
    class Books {
      @Query('books') all() {}
      @ResolveField() title() {}
      @ResolveReference() reference() {}
    }
    expect(read('resolverType', Books)).toBe('Book');
    expect(read('resolverType', methodOf(Books, 'all'))).toBe('Query');
    expect(read('resolverName', methodOf(Books, 'all'))).toBe('books');
    expect(read('fieldResolver', methodOf(Books, 'title'))).toBe(true);
    expect(read('referenceResolver', methodOf(Books, 'reference'))).toBe(true);

    const typeDefs = 'type Query { books: Int }';
    const { module } = await startGraphql('Apollo', { graphql: { typeDefs } });
    expect(module.get(NEST.graphqlOptionsToken)).toMatchObject({ typeDefs });
  });

  // Earlier versions take `@Resolver(() => Query)` for the root type, whatever it names.
  it.runIf(NEST_MAJOR >= 12)('@nestjs/graphql, for a type given as a class', () => {
    @ObjectType()
    class Book {}
    @Resolver(() => Book)
    class Books {}
    expect(read('resolverTypeIsClass', Books)).toBe(true);
  });

  it('@nestjs/swagger', async () => {
    const { METADATA_FACTORY_NAME } = await import(SWAGGER_PLUGIN_CONSTANTS);
    expect(METADATA_FACTORY_NAME).toBe(NEST.apiPluginMetadata);

    class Routes {
      @ApiResponse({ status: 418, description: 'Tea' }) get() {}
    }
    expect(read('apiResponses', methodOf(Routes, 'get'))).toMatchObject({
      418: { description: 'Tea' },
    });
  });
});
