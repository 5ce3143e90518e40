import { rememberUpgrade } from '../transports/ws.js';
import { metadataOf, NEST } from './discovery/nest-metadata.js';
import type { Plan } from './discovery/plan.js';
import type { Handler } from './discovery/handlers.js';
import { lateGuard } from './enforcement/late.guard.js';
import { ClassRateLimitFilter } from './enforcement/rate-limit.filter.js';
import { watchInterceptor } from './enforcement/watch.interceptor.js';
import { RateLimitGuard } from './rate-limit.guard.js';

const classFilter = new ClassRateLimitFilter();

/** A property that Nest assigns a gateway's server to, as it does for `@WebSocketServer()`. */
const SERVER_HOOK = 'rateLimitServerHook';

const listenedTo = new WeakSet<object>();

/** Puts an enhancer at one end of a class's or method's list, once however often it is called. */
function place(key: string, target: object, enhancer: object, end: 'first' | 'last'): void {
  const others = (metadataOf<object[]>(key, target) ?? []).filter((each) => each !== enhancer);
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

/** Binds what a transport needs even without a plan, since a handler may call the service. */
export function bindTransport({ type, transport }: Handler): void {
  // Nest tries a class's filters from the last to the first.
  if (transport === 'ws' || transport === 'rpc') place(NEST.filters, type, classFilter, 'first');
  if (transport === 'ws') listenForUpgrades(type.prototype as object);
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
