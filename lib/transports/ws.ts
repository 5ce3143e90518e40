import type { EventEmitter } from 'node:events';
import type { IncomingMessage } from 'node:http';
import { replyOf } from './error-payload.js';
import {
  addedAnchor,
  type Origin,
  type Transport,
  whenClosed,
  whenDisconnected,
} from './transport.js';

interface Client {
  /** socket.io. */
  handshake?: Pick<Origin, 'headers' | 'query' | 'user' | 'url'> & { address?: string };
  data?: { user?: unknown };
  request?: Pick<Origin, 'user' | 'method' | 'socket'>;
  disconnected?: boolean;
  emit(event: string, payload: unknown): unknown;
  /** ws. */
  send(data: string): void;
  readyState?: number;
  user?: unknown;
}

const WS_CLOSED = 3;

/** A `ws` socket does not keep its upgrade request. */
const upgrades = new WeakMap<object, { request: IncomingMessage & Origin; origin: Origin }>();

/** Listens to a server's `connection` event. socket.io passes no request, and needs none. */
export function rememberUpgrade(client: object, request?: IncomingMessage): void {
  if (!request?.headers) return;
  const origin = {
    headers: request.headers as Origin['headers'],
    socket: { remoteAddress: request.socket.remoteAddress, localPort: request.socket.localPort },
    method: request.method,
    url: request.url,
    path: routedPathOf(request),
    query: Object.fromEntries(new URLSearchParams(request.url?.replace(/^[^?]*/, ''))),
  };
  upgrades.set(client, { request: request as IncomingMessage & Origin, origin });
}

/** Nest's `WsAdapter` routes by the normalized path, so `/public/../chat` is `/chat`. */
function routedPathOf({ url = '/' }: IncomingMessage): string | undefined {
  const base = 'ws://localhost';
  return URL.canParse(url, base) ? new URL(url, base).pathname : undefined;
}

/** Returns undefined for an object that is not a WebSocket client. */
export function originOfSocket(socket: object, body?: unknown): Origin | undefined {
  const { handshake, user, data, request } = socket as Client;
  if (handshake) {
    return {
      headers: handshake.headers,
      socket: { remoteAddress: handshake.address, localPort: request?.socket?.localPort },
      method: request?.method ?? 'GET',
      url: handshake.url,
      query: handshake.query,
      body,
      user: user ?? data?.user ?? request?.user ?? handshake.user,
    };
  }
  const upgrade = upgrades.get(socket);
  return upgrade && { ...upgrade.origin, body, user: user ?? upgrade.request.user };
}

export const ws: Transport = {
  rawOf: (args) => args[0],
  originOf: ([client, body]) =>
    originOfSocket(client as Client, body) ?? { body, user: (client as Client).user },
  // Of `(client, data, ack, pattern)`, Nest reads the pattern from the end.
  anchorOf: (args) => addedAnchor(args, args.length - 1),
  watchClient([socket], onLeave) {
    const client = socket as Client & EventEmitter;
    if (typeof client.once !== 'function') return undefined;
    if (client.disconnected || client.readyState === WS_CLOSED) onLeave();
    return (client.handshake ? whenDisconnected : whenClosed)(client, onLeave);
  },
  deliver(exception, host) {
    const client = host.getArgByIndex<Client>(0);
    // The event answers no message in particular, so it names one where Nest's own errors do.
    const cause = { pattern: host.switchToWs().getPattern() };
    const data = { ...replyOf(exception), cause };
    if (client.handshake) client.emit('exception', data);
    else client.send(JSON.stringify({ event: 'exception', data }));
  },
};
