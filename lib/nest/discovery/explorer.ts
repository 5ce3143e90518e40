import type { OnModuleInit } from '@nestjs/common';
import type { DiscoveryService } from '@nestjs/core';
import { checkNestInternals, graphqlOptionsIn, type Wrapper } from '../internals/framework.js';
import { wrapHandler } from '../internals/handler-wrapper.js';
import type { Runtime } from '../runtime.js';
import { bindPlan, bindServers, bindTransport, unbindGuard } from './bindings.js';
import { asksForLimits, methodDeclarations } from './declarations.js';
import { type Handler, handlersOf } from './handlers.js';
import { documentRoutes, undocument } from './openapi.js';
import { PlanRegistry } from './plan-registry.js';
import { Plan } from './plan.js';
import { isTsRestHandler } from './ts-rest.js';

/** Finds the app's handlers at start-up, has each one planned, and binds what its plan needs. */
export class Explorer implements OnModuleInit {
  readonly registry: PlanRegistry;

  private readonly seen = new Set<unknown>();
  private readonly plans: Plan[] = [];
  private readonly idCounts = new Map<string, number>();
  private hasMessageHandlers = false;

  /** This runs while providers are being made, which is before Nest reads any handler's guards. */
  constructor(
    private readonly discovery: DiscoveryService,
    private readonly runtime: Runtime,
  ) {
    checkNestInternals();
    this.registry = new PlanRegistry(runtime.policies.hasDefaults);
    const classOf = (wrapper: Wrapper): unknown =>
      wrapper.inject ? undefined : (wrapper.metatype ?? classOfInstance(wrapper));
    this.adopt([
      ...this.findHandlers(discovery.getControllers(), classOf, true),
      ...this.findHandlers(discovery.getProviders(), classOf, false),
    ]);
  }

  /** The module waits for this, since a hybrid app may take messages before `onModuleInit`. */
  async prepared(): Promise<this> {
    if (this.hasMessageHandlers) await bindServers();
    return this;
  }

  /** What factories provide is known only now. That is early enough for GraphQL, and for no more. */
  async onModuleInit(): Promise<void> {
    const providers = this.discovery.getProviders();
    const handlers = this.findHandlers(providers, classOfInstance, false);
    const missed = this.adopt(handlers).find(({ handler }) => handler.transport !== 'graphql');
    if (missed) {
      throw new TypeError(
        `The rate limit on ${missed.handler.label} cannot be bound, because a factory provides ` +
          'its gateway. List the class itself in providers',
      );
    }
    for (const { type } of handlers) unbindGuard(type);
    for (const wrapper of [...this.discovery.getControllers(), ...providers]) {
      if (this.runtime.enabled)
        this.registry.checkInstance(classOfInstance(wrapper), wrapper.instance);
    }
    for (const { cost, handler } of this.plans) await cost?.resolveProvider(handler.wrapper);
    this.plans.forEach(checkSeesReply);
    checkFieldResolvers(this.plans, graphqlOptionsIn(providers) as GraphqlOptions[]);
  }

  private findHandlers(
    wrappers: Wrapper[],
    classOf: (wrapper: Wrapper) => unknown,
    areControllers: boolean,
  ): Handler[] {
    return wrappers.flatMap((wrapper) => {
      const type = classOf(wrapper);
      if (typeof type !== 'function' || !type.prototype || this.seen.has(type)) return [];
      this.seen.add(type);
      const handlers = handlersOf(type, wrapper, areControllers);
      bindTransport(type, handlers, this.runtime.engine.reporter.throttle);
      this.hasMessageHandlers ||= handlers.some(({ transport }) => transport === 'rpc');
      return handlers;
    });
  }

  private adopt(handlers: Handler[]): Plan[] {
    const plans = handlers.flatMap(
      (handler) => Plan.of(handler, this.idOf(handler), this.runtime) ?? [],
    );
    if (handlers.some(({ transport }) => transport === 'graphql')) this.registry.noteResolvers();
    for (const { handler, isFollowed } of plans) if (isFollowed) wrapHandler(handler);
    for (const handler of handlers) {
      // Wrapping replaces a method, for every class that inherits it.
      handler.callback = (handler.type.prototype as Record<string, Function>)[handler.method];
      undocument(handler);
    }
    for (const plan of plans) {
      this.plans.push(plan);
      this.registry.add(plan);
      bindPlan(plan);
    }
    documentRoutes(handlers, plans, this.runtime);
    return plans;
  }

  /** Handlers that agree in name and route, as under two module paths, are numbered in order. */
  private idOf({ label, transport, route }: Handler): string {
    const id = JSON.stringify([label, transport, ...route], (_key, value: unknown) =>
      typeof value === 'symbol' || value instanceof RegExp ? value.toString() : value,
    );
    const earlier = this.idCounts.get(id) ?? 0;
    this.idCounts.set(id, earlier + 1);
    return earlier === 0 ? id : `${id} ${earlier}`;
  }
}

function checkSeesReply({ cost, handler }: Plan): void {
  if (!(cost?.hasActual || cost?.isMetering) || !isTsRestHandler(handler.callback)) return;
  throw new TypeError(
    `@TokenCost on ${handler.label} would never see the reply, since a ts-rest handler returns a ` +
      'function. Give it only the estimate, and settle with @Reserved()',
  );
}

/** By its prototype, since reading a property of a mock or a proxy can have effects. */
function classOfInstance({ instance }: Wrapper): unknown {
  if (typeof instance !== 'object' || instance === null) return undefined;
  return (Object.getPrototypeOf(instance) as object | null)?.constructor;
}

export interface GraphqlOptions {
  fieldResolverEnhancers?: string[];
}

/**
 * Nest runs guards, interceptors and filters on field resolvers only where `GraphQLModule` asks for
 * them. This throws if a decorator would be ignored for that reason.
 */
export function checkFieldResolvers(
  plans: readonly Plan[],
  modules: readonly GraphqlOptions[],
): void {
  const runs = (enhancer: string): boolean =>
    modules.every(({ fieldResolverEnhancers }) => fieldResolverEnhancers?.includes(enhancer));

  for (const plan of plans) {
    const { type, method, label, isField } = plan.handler;
    if (!isField) continue;
    for (const enhancer of ['filters', 'interceptors'])
      if (!runs(enhancer)) plan.lacks.add(enhancer);
    const needed = plan.needsResult ? ['guards', 'interceptors'] : ['guards'];
    // Like any guard on a class, a limit there is meant for its queries unless fields opt in.
    const isForRoots =
      !runs('guards') &&
      !asksForLimits(methodDeclarations(type, method)) &&
      plans.some(({ handler }) => handler.type === type && !handler.isField);
    if (isForRoots || needed.every(runs)) continue;
    throw new TypeError(
      `The rate limit on the field resolver ${label} would never run. Give GraphQLModule the ` +
        `option fieldResolverEnhancers: [${needed.map((name) => `'${name}'`).join(', ')}]`,
    );
  }
}
