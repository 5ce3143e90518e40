/**
 * The keys under which Nest's packages keep their metadata. They are the same in Nest 11 and 12.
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
} as const;

export function metadataOf<T = unknown>(key: string, target: object): T | undefined {
  return Reflect.getMetadata(key, target) as T | undefined;
}
