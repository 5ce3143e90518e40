import { MetadataScanner } from '@nestjs/core';
import type { TransportName } from '../../transports/transport.js';
import { lastingNameOf, metadataOf, NEST, type Wrapper } from '../internals/framework.js';
import { asksForLimits, classDeclarations, methodDeclarations } from './declarations.js';

/** A method that Nest calls for requests of one transport. */
export interface Handler {
  type: Function;
  method: string;
  callback: Function;
  transport: TransportName;
  /** A GraphQL resolver below the root. Nest runs guards there only when it is told to. */
  isField: boolean;
  /** Whether the method is an HTTP route, and serves no other transport. */
  isOnlyRoute: boolean;
  /** Where Nest keeps its class, which tells its module. */
  wrapper: Wrapper;
  /** `Class.method`. */
  label: string;
  /** What it answers to, which tells it from a namesake in another module. */
  route: unknown[];
}

type Role = Pick<Handler, 'transport' | 'isField' | 'route'>;

const ROOT_TYPES: unknown[] = ['Query', 'Mutation', 'Subscription'];

/** Nest runs no guard on it, whatever `GraphQLModule` asks for. */
const UNGUARDED_RESOLVER = '__resolveType';

/** The handlers of a controller or provider. It throws on a decorator that Nest would never run. */
export function handlersOf(type: Function, wrapper: Wrapper, isController: boolean): Handler[] {
  const prototype = type.prototype as Record<string, Function>;
  const methods = new MetadataScanner().getAllMethodNames(prototype);
  const handlers = methods.flatMap((method) => {
    const callback = prototype[method];
    const label = `${lastingNameOf(type)}.${method}`;
    const roles = isController
      ? controllerRoles(type, callback)
      : providerRoles(type, method, callback);
    const isOnlyRoute = roles.every(({ transport }) => transport === 'http');
    return roles.map((role) => ({ ...role, type, method, callback, isOnlyRoute, wrapper, label }));
  });
  // Several handlers may share the decorators of a method that is none itself, as with ts-rest.
  const reached = new Set(handlers.map(({ method }) => methodDeclarations(type, method)));
  for (const method of methods) {
    const declarations = methodDeclarations(type, method);
    if (asksForLimits(declarations) && !reached.has(declarations))
      throw neverRuns(`${lastingNameOf(type)}.${method}`, 'it is not');
  }
  if (handlers.length === 0 && classDeclarations(type).some(asksForLimits)) {
    throw neverRuns(type.name, 'it has no method that is');
  }
  return handlers;
}

function controllerRoles(type: Function, callback: Function): Role[] {
  const roles: Role[] = [];
  const httpMethod = metadataOf(NEST.httpMethod, callback);
  if (httpMethod !== undefined) {
    const parts = [NEST.host, NEST.path, NEST.version].flatMap((key) => [
      metadataOf(key, type),
      metadataOf(key, callback),
    ]);
    roles.push({ transport: 'http', isField: false, route: [httpMethod, ...parts] });
  }
  if (metadataOf(NEST.rpcHandler, callback) !== undefined) {
    roles.push({
      transport: 'rpc',
      isField: false,
      route: [metadataOf(NEST.rpcPattern, callback)],
    });
  }
  return roles;
}

function providerRoles(type: Function, method: string, callback: Function): Role[] {
  const roles: Role[] = [];
  if (metadataOf(NEST.gateway, type) && metadataOf(NEST.wsHandler, callback)) {
    const { namespace, path } =
      metadataOf<Record<string, unknown>>(NEST.gatewayOptions, type) ?? {};
    const route = [namespace, path, metadataOf(NEST.wsMessage, callback)];
    roles.push({ transport: 'ws', isField: false, route });
  }
  return [...roles, ...resolverRoles(type, method, callback)];
}

function resolverRoles(type: Function, method: string, callback: Function): Role[] {
  const declarer = metadataOf(NEST.resolverType, callback) ? callback : type;
  const parent = metadataOf(NEST.resolverType, declarer);
  if (parent === undefined || method === UNGUARDED_RESOLVER) return [];
  const isRoot = ROOT_TYPES.includes(parent);
  const isMarked = [NEST.fieldResolver, NEST.referenceResolver].some((key) =>
    metadataOf(key, callback),
  );
  // Under `@Resolver('Query')` every method is a resolver, but not under `@Resolver(() => Query)`.
  if (!isMarked && (!isRoot || metadataOf(NEST.resolverTypeIsClass, declarer))) return [];
  const route = [parent, metadataOf(NEST.resolverName, callback)];
  return [{ transport: 'graphql', isField: !isRoot, route }];
}

function neverRuns(label: string, problem: string): Error {
  return new TypeError(
    `A rate limit decorator on ${label} would never run: ${problem} a controller's route or message ` +
      "pattern, a gateway's @SubscribeMessage, or a GraphQL resolver. Use LimiterService there",
  );
}
