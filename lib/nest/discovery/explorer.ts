import type { OnApplicationBootstrap, OnModuleInit } from '@nestjs/common';
import type { DiscoveryService } from '@nestjs/core';
import { graphqlOptionsIn, type Wrapper } from '../internals/framework.js';
import { wrapHandler } from '../internals/handler-wrapper.js';
import { observeMicroservices } from '../internals/servers.js';
import type { Runtime } from '../runtime.js';
import { bindPlan, bindPlatform, bindTransport, unbindGuard } from './bindings.js';
import { isTsRestHandler } from './declarations.js';
import { type Handler, handlersOf } from './handlers.js';
import { documentRoutes, undocument } from './openapi.js';
import { PlanRegistry } from './plan-registry.js';
import { Plan } from './plan.js';

/** Finds the app's handlers at start-up, has each one planned, and binds what its plan needs. */
export class Explorer implements OnModuleInit, OnApplicationBootstrap {
  readonly registry: PlanRegistry;

  private readonly seen = new Set<unknown>();
  private readonly plans: Plan[] = [];
  private readonly idCounts = new Map<string, number>();
  private hasMessageHandlers = false;
  private isPlatformBound = false;

  /** This runs while providers are being made, which is before Nest reads any handler's guards. */
  constructor(
    private readonly discovery: DiscoveryService,
    private readonly runtime: Runtime,
  ) {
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
    if (this.hasMessageHandlers) await observeMicroservices(this.runtime.engine.reporter.throttle);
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
    const modules = graphqlOptionsIn(providers);
    const lacking = ['guards', 'interceptors', 'filters'].filter((enhancer) =>
      modules.some((options) => !options.fieldResolverEnhancers?.includes(enhancer)),
    );
    for (const plan of this.plans) if (plan.handler.isField) plan.doWithout(lacking, this.plans);
  }

  /** By now the app and its modules have added their middleware, and no request has come. */
  onApplicationBootstrap(): void {
    const { runtime, discovery } = this;
    // A hybrid app's microservice may run the hook a second time.
    if (!runtime.host.httpAdapter || !runtime.enabled || this.isPlatformBound) return;
    this.isPlatformBound = true;
    bindPlatform(runtime, graphqlOptionsIn(discovery.getProviders()).length > 0);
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
      bindTransport(type, handlers);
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
