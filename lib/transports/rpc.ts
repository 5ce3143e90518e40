import { throwError } from 'rxjs';
import { payloadOf } from './error-payload.js';
import type { Origin, Transport } from './transport.js';

/** A transporter's context for one message. For gRPC it is the call's metadata. */
interface MessageContext {
  user?: unknown;
  getMap?(): Origin['headers'];
}

/** By HTTP status: INVALID_ARGUMENT, RESOURCE_EXHAUSTED and UNAVAILABLE. */
const GRPC_STATUS: Record<number, number> = { 400: 3, 429: 8, 503: 14 };

/** A gRPC handler that takes the stream itself gets `(call, callback)`. */
function contextOf([first, second]: unknown[]): MessageContext {
  const metadata = (first as { metadata?: MessageContext } | undefined)?.metadata;
  return (typeof second === 'object' ? second : metadata) ?? (first as MessageContext);
}

export const rpc: Transport = {
  rawOf: contextOf,
  originOf(args) {
    const context = contextOf(args);
    // The payload is the sender's to write, so no user is taken from it.
    return { headers: context?.getMap?.(), body: args[0], user: context?.user };
  },
  anchorOf: contextOf,
  deliver(exception, host) {
    const payload = payloadOf(exception);
    const context = contextOf(host.getArgs());
    if (!context?.getMap) return throwError(() => ({ status: 'error', ...payload }));

    // A gRPC error has only a number, a text and metadata. This makes some without an import.
    const Metadata = context.constructor as new () => { set(key: string, value: string): void };
    const metadata = new Metadata();
    metadata.set('code', payload.code);
    if (payload.retryAfterMs) metadata.set('retry-after-ms', String(payload.retryAfterMs));
    const { message } = payload;
    return throwError(() => ({ code: GRPC_STATUS[exception.getStatus()], message, metadata }));
  },
};
