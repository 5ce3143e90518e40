import type { EventEmitter } from 'node:events';
import type { IncomingMessage, ServerResponse } from 'node:http';
import { sharedListener } from '../core/shared-listener.js';
import type { Outcome } from '../limiter/holdings.js';
import { RateLimitException } from '../limiter/rate-limit.exception.js';
import { writeRetryHeaders } from './headers/retry-headers.js';
import type { Origin, SetHeader, Transport } from './transport.js';

/** Fastify's reply, which wraps Node's response. Express's response is Node's. */
interface Reply {
  raw: ServerResponse;
  header(name: string, value: string): unknown;
  removeHeader(name: string): unknown;
}

const setOnReply: SetHeader = (reply, name, value) => {
  if (value === undefined) (reply as Reply).removeHeader(name);
  else (reply as Reply).header(name, value);
};

const setOnResponse: SetHeader = (response, name, value) => {
  if (value === undefined) (response as ServerResponse).removeHeader(name);
  else (response as ServerResponse).setHeader(name, value);
};

/** Asked once for all headers, since each property read is slow on Express's objects. */
function headerSetterFor(response: unknown): SetHeader | undefined {
  const { raw } = response as Partial<Reply>;
  if ((raw ?? (response as ServerResponse)).headersSent) return undefined;
  return raw ? setOnReply : setOnResponse;
}

const whenClosed = sharedListener<EventEmitter>((socket, listener) =>
  socket.once('close', listener),
);

function watchResponse([request, reply]: unknown[], onEnd: (outcome: Outcome) => void): void {
  const response = (reply as Partial<Reply>).raw ?? (reply as ServerResponse);
  const { socket } = request as IncomingMessage;
  let hasEnded = false;
  let stopWaiting: (() => void) | undefined;
  const end = (): void => {
    if (hasEnded) return;
    hasEnded = true;
    stopWaiting?.();
    const status = response.statusCode < 400 ? 'success' : 'failure';
    onEnd(response.writableEnded ? status : 'unknown');
  };
  if (response.destroyed || socket?.destroyed) return end();
  response.on('finish', end).on('close', end);
  // A pipelined response that still waits for the connection is not told when that closes.
  if (response.socket === null && socket) stopWaiting = whenClosed(socket, end);
}

export const http: Transport = {
  rawOf: (args) => args[0],
  originOf: (args) => args[0] as Origin,
  anchorOf: (args) => args[0] as object,
  headerSetterFor,
  responseOf: (args) => (onEnd) => watchResponse(args, onEnd),
  deliver(exception, host, byDefault) {
    if (exception instanceof RateLimitException) {
      const response: unknown = host.getArgByIndex(1);
      const setHeader = headerSetterFor(response);
      if (setHeader) writeRetryHeaders(exception.decision.retryAfterMs, response, setHeader);
    }
    return byDefault();
  },
};
