import { type CanActivate, type ExceptionFilter, Inject, Scope, type Type } from '@nestjs/common';
import * as common from '@nestjs/common/constants.js';
import {
  type AbstractHttpAdapter,
  type ApplicationConfig,
  type DiscoveryService,
  ModuleRef,
} from '@nestjs/core';

/**
 * The keys under which Nest's packages keep their metadata. Those of the optional packages are
 * spelled out, since an app may not have them. If one is renamed, a limited handler is not found,
 * and that stops start-up.
 */
export const NEST = {
  guards: common.GUARDS_METADATA,
  interceptors: common.INTERCEPTORS_METADATA,
  filters: common.EXCEPTION_FILTERS_METADATA,
  caughtExceptions: common.FILTER_CATCH_EXCEPTIONS,
  path: common.PATH_METADATA,
  httpMethod: common.METHOD_METADATA,
  httpCode: common.HTTP_CODE_METADATA,
  host: common.HOST_METADATA,
  version: common.VERSION_METADATA,
  rpcHandler: 'microservices:handler_type',
  rpcPattern: 'microservices:pattern',
  gateway: 'websockets:is_gateway',
  gatewayOptions: 'websockets:gateway_options',
  gatewayServer: 'websockets:is_socket',
  wsHandler: 'websockets:message_mapping',
  wsMessage: 'message',
  resolverType: 'graphql:resolver_type',
  resolverTypeIsClass: 'graphql:resolver_type_reference',
  resolverName: 'graphql:resolver_name',
  fieldResolver: 'graphql:resolve_property',
  referenceResolver: 'graphql:resolve_reference',
  graphqlOptionsToken: 'GqlModuleOptions',
  apiResponses: 'swagger/apiResponse',
  apiPluginMetadata: '_OPENAPI_METADATA_FACTORY',
} as const;

/** A controller or a provider, as Nest keeps it. */
export type Wrapper = ReturnType<DiscoveryService['getProviders']>[number];

export function metadataOf<T = unknown>(key: string, target: object): T | undefined {
  return Reflect.getMetadata(key, target) as T | undefined;
}

/** Puts an enhancer at one end of a class's or method's list, once however often it is called. */
export function placeEnhancer(
  key: string,
  target: object,
  enhancer: object,
  end: 'first' | 'last' | 'nowhere',
): void {
  const list = (metadataOf<object[]>(key, target) ?? []).filter((each) => each !== enhancer);
  if (end !== 'nowhere') list.splice(end === 'first' ? 0 : list.length, 0, enhancer);
  Reflect.defineMetadata(key, list, target);
}

/** A class's name, unless `mixin()` made that up, which it does anew in each process. */
export function lastingNameOf({ name }: Function): string {
  return /^[\da-f]{21}$/.test(name) ? 'Mixin' : name;
}

/** A `ValidationPipe` that checks custom decorators would try to make a value of the declared type. */
export function hideParameterType(prototype: object, method: string | symbol, index: number): void {
  const types: unknown = Reflect.getOwnMetadata(common.PARAMTYPES_METADATA, prototype, method);
  if (Array.isArray(types)) types[index] = Object;
}

/**
 * Nest adds `APP_GUARD`s and `APP_FILTER`s after all providers are made. So a guard that a provider
 * adds runs before every other, and such a filter is tried after every other.
 */
export function bindBeforeTheApp(
  config: ApplicationConfig,
  guard: CanActivate,
  filter: ExceptionFilter,
): void {
  if (config.getGlobalGuards().some((other) => other instanceof guard.constructor)) {
    throw new Error(
      'RateLimitModule is imported twice. It is global: keep one forRoot(), in the root module',
    );
  }
  config.addGlobalGuard(guard);
  config.addGlobalFilter(filter);
}

/** What a class in the same module would be given for `token`. It rejects unless that is one lasting instance. */
export async function injectBeside({ host }: Wrapper, token: Type): Promise<unknown> {
  class Dependent {
    constructor(readonly dependency: unknown) {}
  }
  Inject(token)(Dependent, undefined, 0);
  const moduleRef = host?.getProviderByKey<ModuleRef>(ModuleRef).instance as ModuleRef;
  const { dependency } = await moduleRef.create(Dependent);
  // For either scope below, Nest 10 has injected an object whose constructor never ran.
  const { scope } = moduleRef.introspect(token);
  if (scope === Scope.REQUEST) throw new Error(`${token.name} is request-scoped`);
  if (scope === Scope.TRANSIENT)
    return moduleRef.resolve(token, undefined, { strict: host?.hasProvider(token) });
  return dependency;
}

/** The options of each `GraphQLModule` among the providers. */
export function graphqlOptionsIn(providers: Wrapper[]): { fieldResolverEnhancers?: string[] }[] {
  const options = providers.filter(({ token }) => token === NEST.graphqlOptionsToken);
  if (options.length === 0 && providers.some(({ name }) => name === 'GraphQLModule')) {
    throw unsupported("GraphQLModule's options");
  }
  return options.map(({ instance }) => instance as object);
}

/** The error for a version of Nest that works differently inside. */
export function unsupported(what: string): Error {
  return new Error(
    `nestjs-token-limiter does not find ${what} in this version of Nest, so its limits would not ` +
      'hold. Upgrade nestjs-token-limiter, or use a version of Nest that it supports',
  );
}

/** Nest has no hook between closing the server and the app's first `onApplicationShutdown`. */
export function afterServerCloses(adapter: AbstractHttpAdapter, task: () => Promise<void>): void {
  const close = adapter.close.bind(adapter) as () => unknown;
  adapter.close = async (): Promise<void> => {
    await close();
    await task();
  };
}
