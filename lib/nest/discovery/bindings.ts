import type { LogThrottle } from '../../limiter/telemetry/log.js';
import { noteClosing, noteEvent, noteListening } from '../../transports/events.js';
import { noteDelivery } from '../../transports/rabbitmq.js';
import { rememberUpgrade } from '../../transports/ws.js';
import { lateGuard, RateLimitGuard } from '../guards.js';
import { metadataOf, NEST, observeServers, placeEnhancer } from '../internals/framework.js';
import { bindWrapper } from '../internals/handler-wrapper.js';
import { HybridStandIn } from '../internals/hybrid-stand-in.js';
import { RateLimitFilter } from '../rate-limit.filter.js';
import type { Handler } from './handlers.js';
import type { Plan } from './plan.js';

/** Global filters never reach a gateway. */
const gatewayFilter = new RateLimitFilter(undefined);

const standIns = new WeakMap<Function, HybridStandIn>();

/** A property that Nest assigns a gateway's server to, as it does for `@WebSocketServer()`. */
const SERVER_HOOK = 'rateLimitServerHook';

const listenedTo = new WeakSet<object>();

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
export function bindTransport(
  type: Function,
  handlers: readonly Handler[],
  throttle: LogThrottle,
): void {
  if (metadataOf(NEST.gateway, type)) {
    placeEnhancer(NEST.filters, type, gatewayFilter, 'first');
    listenForUpgrades(type.prototype as object);
  }
  const patterns = handlers.filter(({ transport }) => transport === 'rpc');
  if (patterns.length > 0) bindStandIn(type, patterns, throttle);
}

/** For an app that has message handlers, and so has `@nestjs/microservices`. */
export function bindServers(): Promise<void> {
  return observeServers({
    listening: noteListening,
    closing: noteClosing,
    event: noteEvent,
    delivery: noteDelivery,
  });
}

/** Global guards reach every resolver, and Nest rejects a guard by class on one from a factory. */
export function unbindGuard(resolver: Function): void {
  placeEnhancer(NEST.guards, resolver, RateLimitGuard, 'nowhere');
}

function bindStandIn(type: Function, patterns: readonly Handler[], throttle: LogThrottle): void {
  const standIn = standIns.get(type) ?? new HybridStandIn(type, throttle);
  standIns.set(type, standIn);
  standIn.serveNewApp(throttle);
  placeEnhancer(NEST.guards, type, standIn, 'first');
  // On the class it would take the refusals of the controller's HTTP routes too.
  for (const { callback } of patterns)
    placeEnhancer(NEST.filters, callback, standIn.filter, 'first');
}

function listenForUpgrades(gateway: object): void {
  if (SERVER_HOOK in gateway) return;
  Reflect.defineMetadata(NEST.gatewayServer, true, gateway, SERVER_HOOK);
  Object.defineProperty(gateway, SERVER_HOOK, {
    enumerable: true,
    set(server: { on?(event: 'connection', listener: typeof rememberUpgrade): unknown }) {
      if (!server || listenedTo.has(server)) return;
      listenedTo.add(server);
      server.on?.('connection', rememberUpgrade);
    },
  });
}
