import {
  Catch,
  Controller,
  HttpCode,
  Inject,
  mixin,
  Post,
  Req,
  RequestMethod,
  Scope,
  type Type,
  UseFilters,
  UseGuards,
  UseInterceptors,
  Version,
} from '@nestjs/common';
import {
  type AbstractHttpAdapter,
  type ApplicationConfig,
  type DiscoveryService,
  ModuleRef,
} from '@nestjs/core';

// Everything that this package knows of Nest beyond its public API is in this file.

/**
 * The keys under which Nest's packages keep their metadata. They are the same in Nest 10 to 12.
 * Naming them here spares importing packages that an app may not have.
 */
export const NEST = {
  guards: '__guards__',
  interceptors: '__interceptors__',
  filters: '__exceptionFilters__',
  caughtExceptions: '__filterCatchExceptions__',
  path: 'path',
  httpMethod: 'method',
  httpCode: '__httpCode__',
  host: 'host',
  version: '__version__',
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

/** Has Nest pass a route its request in one more parameter. No pipe sees such a parameter. */
export function passRequestAt(index: number, type: Function, method: string): void {
  Req()(type.prototype as object, method, index);
}

/** A class's name, unless `mixin()` made that up, which it does anew in each process. */
export function lastingNameOf({ name }: Function): string {
  return /^[\da-f]{21}$/.test(name) ? 'Mixin' : name;
}

/**
 * Nest adds `APP_GUARD`s and `APP_FILTER`s after all providers are made. So a guard that a provider
 * adds runs before every other, and such a filter is tried after every other.
 */
export function bindBeforeTheApp(
  config: ApplicationConfig,
  guard: Parameters<ApplicationConfig['addGlobalGuard']>[0],
  filter: Parameters<ApplicationConfig['addGlobalFilter']>[0],
): void {
  config.addGlobalGuard(guard);
  config.addGlobalFilter(filter);
}

export function globalGuardsOf(config: ApplicationConfig): unknown[] {
  return config.getGlobalGuards();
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
export function graphqlOptionsIn(providers: readonly Wrapper[]): unknown[] {
  const options = providers.filter(({ token }) => token === NEST.graphqlOptionsToken);
  if (options.length === 0 && providers.some(({ name }) => name === 'GraphQLModule')) {
    throw unsupported("GraphQLModule's options");
  }
  return options.map(({ instance }): unknown => instance);
}

/** What Nest's microservice servers are seen to do. A guard or a filter can learn none of it. */
export interface ServerObserver {
  listening(server: object): void;
  closing(server: object): void;
  /** A message has come that Nest will not answer. */
  event(server: object, context: unknown): void;
  /** A message has come on a RabbitMQ channel that waits for acknowledgements. */
  delivery(message: unknown, channel: object): void;
}

const observed = new WeakSet<object>();

/** Has every microservice server in the process report to `observer`. Only the first call counts. */
export async function observeServers(observer: ServerObserver): Promise<void> {
  const { Server, ServerKafka, ServerRMQ } = await import('@nestjs/microservices');
  if (observed.has(Server)) return;
  for (const type of [Server, ServerKafka])
    before(type, 'handleEvent', (server, [, , context]) => observer.event(server, context));
  for (const type of [ServerKafka, ServerRMQ]) {
    before(type, 'listen', (server) => observer.listening(server));
    before(type, 'close', (server) => observer.closing(server));
  }
  before(ServerRMQ, 'handleMessage', (server, [message, channel]) => {
    // Nest's default is true, but amqplib takes an `undefined` that is given for false.
    const { noAck } = { noAck: true, ...(server as { options?: object }).options };
    if (!noAck) observer.delivery(message, channel as object);
  });
  observed.add(Server);
}

function before(
  type: Function | undefined,
  method: string,
  observe: (server: object, args: unknown[]) => void,
): void {
  const prototype = type?.prototype as Record<string, Function | undefined> | undefined;
  const original = prototype?.[method];
  if (!original) throw unsupported(`the method ${method} of a microservice server`);
  prototype[method] = function (this: object, ...args: unknown[]): unknown {
    observe(this, args);
    return original.apply(this, args);
  };
}

/**
 * Tries each key of `@nestjs/common` on Nest's real decorators, since limits would silently lapse
 * if one were renamed. With a key of another package, a limited handler is not found, and that
 * stops start-up by itself.
 */
export function checkNestInternals(): void {
  class Probe {
    handle(): void {}
  }
  const handler = Object.getOwnPropertyDescriptor(Probe.prototype, 'handle') as PropertyDescriptor;
  const enhancer = { canActivate: () => true, intercept: () => ({}) as never, catch: () => {} };
  const onMethod: [keyof typeof NEST, MethodDecorator, unknown][] = [
    ['guards', UseGuards(enhancer), enhancer],
    ['interceptors', UseInterceptors(enhancer), enhancer],
    ['filters', UseFilters(enhancer), enhancer],
    ['httpMethod', Post(), RequestMethod.POST],
    ['path', Post('probe'), 'probe'],
    ['httpCode', HttpCode(202), 202],
    ['version', Version('probe'), 'probe'],
  ];
  const onClass: [keyof typeof NEST, ClassDecorator, unknown][] = [
    ['host', Controller({ host: 'probe' }), 'probe'],
    ['caughtExceptions', Catch(Probe), Probe],
  ];
  const expect = (name: keyof typeof NEST, target: object, value: unknown): void => {
    if (![metadataOf(NEST[name], target)].flat().includes(value)) {
      throw unsupported(`the metadata '${NEST[name]}'`);
    }
  };
  for (const [name, decorate, value] of onMethod) {
    decorate(Probe.prototype, 'handle', handler);
    expect(name, handler.value as object, value);
  }
  for (const [name, decorate, value] of onClass) {
    decorate(Probe);
    expect(name, Probe, value);
  }
  if (lastingNameOf(mixin(class {})) !== 'Mixin') throw unsupported('the name of a mixin()');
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
