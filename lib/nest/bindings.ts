import { rememberUpgrade } from '../transports/ws.js';
import { metadataOf, NEST } from './discovery/nest-metadata.js';
import type { Plan } from './discovery/plan.js';
import type { Handler } from './discovery/handlers.js';
import { HybridStandIn } from './enforcement/hybrid-stand-in.js';
import { lateGuard } from './enforcement/late.guard.js';
import { RateLimitFilter } from './enforcement/rate-limit.filter.js';
import { watchInterceptor } from './enforcement/watch.interceptor.js';
import { RateLimitGuard } from './rate-limit.guard.js';

/** Global filters never reach a gateway. */
const gatewayFilter = new RateLimitFilter();

const standIns = new WeakMap<Function, HybridStandIn>();

/** A property that Nest assigns a gateway's server to, as it does for `@WebSocketServer()`. */
const SERVER_HOOK = 'rateLimitServerHook';

const listenedTo = new WeakSet<object>();

function allBut(key: string, target: object, enhancer: object): object[] {
  return (metadataOf<object[]>(key, target) ?? []).filter((each) => each !== enhancer);
}

/** Puts an enhancer at one end of a class's or method's list, once however often it is called. */
function place(key: string, target: object, enhancer: object, end: 'first' | 'last'): void {
  const others = allBut(key, target, enhancer);
  Reflect.defineMetadata(
    key,
    end === 'first' ? [enhancer, ...others] : [...others, enhancer],
    target,
  );
}

/**
 * Makes the guard the first of a class's own. That stands in where global guards do not reach:
 * gateways in Nest 11, and a hybrid app's microservice.
 */
export function bindGuard(type: object): void {
  place(NEST.guards, type, RateLimitGuard, 'first');
}

/** Binds what a plan needs, and nothing else, since an interceptor slows a route by a tenth. */
export function bindPlan({ handler, mayBeLate, mayWatch }: Plan): void {
  if (mayBeLate) place(NEST.guards, handler.callback, lateGuard, 'last');
  if (mayWatch) place(NEST.interceptors, handler.callback, watchInterceptor, 'last');
}

/**
 * Binds what a class's transport needs even without a plan, since its code may call the service.
 * Nest tries filters from the last to the first, so these come after the app's own.
 */
export function bindTransport(type: Function, handlers: readonly Handler[]): void {
  if (metadataOf(NEST.gateway, type)) {
    place(NEST.filters, type, gatewayFilter, 'first');
    listenForUpgrades(type.prototype as object);
  }
  const patterns = handlers.filter(({ transport }) => transport === 'rpc');
  if (patterns.length > 0) bindStandIn(type, patterns);
}

/** Global guards reach every resolver, and Nest rejects a guard by class on one from a factory. */
export function unbindGuard(resolver: Function): void {
  Reflect.defineMetadata(NEST.guards, allBut(NEST.guards, resolver, RateLimitGuard), resolver);
}

function bindStandIn(type: Function, patterns: readonly Handler[]): void {
  const standIn = standIns.get(type) ?? new HybridStandIn(type);
  standIns.set(type, standIn);
  // An earlier app in this process may have needed it.
  standIn.isNeeded = false;
  place(NEST.guards, type, standIn, 'first');
  // On the class it would take the refusals of the controller's HTTP routes too.
  for (const { callback } of patterns) place(NEST.filters, callback, standIn.filter, 'first');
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
