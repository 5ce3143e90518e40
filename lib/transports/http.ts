import type { IncomingMessage, ServerResponse } from 'node:http';
import type { Http2ServerResponse } from 'node:http2';
import { detached } from '../core/background.js';
import { RateLimitException } from '../limiter/rate-limit.exception.js';
import { writeRetryHeaders } from './headers/styles.js';
import {
  type HeaderTarget,
  type OnResponseEnd,
  type Origin,
  type Transport,
  whenClosed,
} from './transport.js';

/** Fastify's reply wraps Node's response. Express's response is Node's. */
function nodeResponseOf(reply: unknown): ServerResponse {
  return (reply as { raw?: ServerResponse }).raw ?? (reply as ServerResponse);
}

/** Headers that are set on Fastify's reply would be lost when a handler writes to `reply.raw`. */
export function headerTargetOf(reply: unknown): HeaderTarget | undefined {
  const response = nodeResponseOf(reply);
  return response.headersSent ? undefined : response;
}

const CLOSED_STREAM_CHECK_MS = 1000;

function watchResponse([request, reply]: unknown[], onEnd: OnResponseEnd): true {
  const response = nodeResponseOf(reply);
  const { socket } = request as IncomingMessage;
  const { stream } = response as Partial<Pick<Http2ServerResponse, 'stream'>>;
  let hasEnded = false;
  let stopWaiting: (() => void) | undefined;
  const end = (wasSent: boolean): void => {
    if (hasEnded) return;
    hasEnded = true;
    stopWaiting?.();
    onEnd(wasSent ? response.statusCode : undefined);
  };
  const close = (): void => end(response.writableEnded);
  // A serverless adapter's response finishes without `writableEnded`, and HTTP/2's when it is cut.
  response.on('finish', stream ? close : end.bind(undefined, true)).on('close', close);
  if (response.destroyed || socket?.destroyed) close();
  else if (stream?.session) {
    // Node emits nothing for a stream that the client closes just as it is answered.
    const check = (): unknown => stream.closed && close();
    const timer = detached(() => setInterval(check, CLOSED_STREAM_CHECK_MS).unref());
    stopWaiting = () => clearInterval(timer);
  } else if (response.socket === null && socket) {
    // A pipelined response that still waits for the connection is not told when that closes.
    stopWaiting = whenClosed(socket, close);
  }
  return true;
}

export const http: Transport = {
  rawOf: (args) => args[0],
  originOf: (args) => args[0] as Origin,
  anchorOf: (args) => args[0] as object,
  headersOf: (args) => headerTargetOf(args[1]),
  watchResponse,
  deliver(exception, host, byDefault) {
    if (exception instanceof RateLimitException) {
      const response = headerTargetOf(host.getArgByIndex(1));
      if (response) writeRetryHeaders(exception.decision.retryAfterMs, response);
    }
    return byDefault();
  },
};
