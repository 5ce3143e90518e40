// What the servers of gateways and microservices are seen to do. No guard or filter can learn it.

import type { EventEmitter } from 'node:events';
import type { LogThrottle } from '../../log.js';
import * as events from '../../transports/events.js';
import { noteDelivery } from '../../transports/rabbitmq.js';
import { rememberUpgrade } from '../../transports/ws.js';
import { NEST, unsupported } from './framework.js';

/** A property that Nest assigns a gateway's server to, as it does for `@WebSocketServer()`. */
const SERVER_HOOK = 'rateLimitServerHook';

const observed = new WeakSet<object>();

/** @param gateway Its prototype. */
export function observeGateway(gateway: object): void {
  if (SERVER_HOOK in gateway) return;
  Reflect.defineMetadata(NEST.gatewayServer, true, gateway, SERVER_HOOK);
  Object.defineProperty(gateway, SERVER_HOOK, {
    enumerable: true,
    set(server: Partial<EventEmitter> | undefined) {
      if (!server || observed.has(server)) return;
      observed.add(server);
      server.on?.('connection', rememberUpgrade);
    },
  });
}

/** For an app that has message handlers, and so has `@nestjs/microservices`. */
export async function observeMicroservices(throttle: LogThrottle): Promise<void> {
  events.throttleEventLogWith(throttle);
  const { Server, ServerKafka, ServerRMQ } = await import('@nestjs/microservices');
  if (observed.has(Server)) return;
  for (const type of [Server, ServerKafka])
    before(type, 'handleEvent', (server, [, , context]) => events.noteEvent(server, context));
  for (const type of [ServerKafka, ServerRMQ]) {
    before(type, 'listen', events.noteListening);
    before(type, 'close', events.noteClosing);
  }
  before(ServerRMQ, 'handleMessage', (server, [message, channel]) => {
    // Nest's default is true, but amqplib takes an `undefined` that is given for false.
    const { noAck } = { noAck: true, ...(server as { options?: object }).options };
    if (!noAck) noteDelivery(message, channel as object);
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
