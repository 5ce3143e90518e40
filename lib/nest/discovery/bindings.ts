import { show } from '../../core/bounds.js';
import { rememberReply } from '../../transports/graphql.js';
import { type FastifyApp, gateExpress, gateFastify } from '../../transports/platforms.js';
import { lateGuard, RateLimitGuard } from '../guards.js';
import { metadataOf, NEST, placeEnhancer } from '../internals/framework.js';
import { bindWrapper } from '../internals/handler-wrapper.js';
import { HybridStandIn } from '../internals/hybrid-stand-in.js';
import { observeGateway } from '../internals/servers.js';
import { RateLimitFilter } from '../rate-limit.filter.js';
import type { Runtime } from '../runtime.js';
import type { Handler } from './handlers.js';
import type { Plan } from './plan.js';

/** Global filters never reach a gateway. */
const gatewayFilter = new RateLimitFilter(undefined);

const standIns = new WeakMap<Function, HybridStandIn>();

/**
 * Makes the guard the first of a class's own. That stands in where global guards do not reach:
 * gateways before Nest 12, and a hybrid app's microservice.
 */
export function bindGuard(type: object): void {
  placeEnhancer(NEST.guards, type, RateLimitGuard, 'first');
}

/** Binds what a plan needs, and nothing else. */
export function bindPlan({ handler, mayBeLate, isFollowed }: Plan): void {
  if (mayBeLate) placeEnhancer(NEST.guards, handler.callback, lateGuard, 'last');
  if (isFollowed) bindWrapper(handler);
}

/**
 * Binds what a class's transport needs even without a plan, since its code may call the service.
 * Nest tries filters from the last to the first, so these come after the app's own.
 */
export function bindTransport(type: Function, handlers: readonly Handler[]): void {
  if (metadataOf(NEST.gateway, type)) {
    placeEnhancer(NEST.filters, type, gatewayFilter, 'first');
    observeGateway(type.prototype as object);
  }
  const patterns = handlers.filter(({ transport }) => transport === 'rpc');
  if (patterns.length === 0) return;
  const standIn = standIns.get(type) ?? new HybridStandIn(type);
  standIns.set(type, standIn);
  standIn.serveNewApp();
  placeEnhancer(NEST.guards, type, standIn, 'first');
  // On the class it would take the refusals of the controller's HTTP routes too.
  for (const { callback } of patterns)
    placeEnhancer(NEST.filters, callback, standIn.filter, 'first');
}

/** Global guards reach every resolver, and Nest rejects a guard by class on one from a factory. */
export function unbindGuard(resolver: Function): void {
  placeEnhancer(NEST.guards, resolver, RateLimitGuard, 'nowhere');
}

/** Adds to Express or Fastify what the app's options need there. Most apps need nothing. */
export function bindPlatform({ host, beforeRouting, headers }: Runtime, hasGraphql: boolean): void {
  const adapter = host.httpAdapter;
  const platform = adapter.getType();
  if (platform === 'fastify') {
    const app = adapter.getInstance<FastifyApp>();
    if (beforeRouting) gateFastify(app, beforeRouting.gate);
    // Mercurius, which is what decorates the app, gives resolvers the reply.
    if (headers.isOn && hasGraphql && !app.hasDecorator('graphql'))
      app.addHook('onRequest', rememberReply);
  } else if (beforeRouting) {
    if (platform !== 'express') {
      throw new TypeError(
        `The beforeRouting option needs Express or Fastify, but the app is on ${show(platform)}. Use always`,
      );
    }
    gateExpress(adapter.getInstance(), beforeRouting.gate);
  }
}
