import { Socket } from 'node:net';
import { throwError } from 'rxjs';
import { isOwnException, replyOf } from './error-payload.js';
import { handlersOfEvent, refuseEvent, whenClosing } from './events.js';
import {
  addGrpcStatus,
  failCall,
  grpcCallOf,
  grpcMetadataOf,
  watchCaller,
  watchStreamResponse,
} from './grpc.js';
import { isKafka, keepInGroup } from './kafka.js';
import { takeDelivery } from './rabbitmq.js';
import { addedAnchor, type Origin, type Transport, whenClosed } from './transport.js';

/** What is used of Nest's `TcpContext`. */
interface TcpContext {
  getSocketRef(): { socket?: unknown };
}

/** Nest reads `(payload, context, gRPC call)`. */
const POSITIONS_READ = 3;

/** A transporter's context for one message. For gRPC it is the call's metadata. */
const contextOf = (args: unknown[]): unknown => grpcMetadataOf(args) ?? args[1];

/** The arguments of the calls whose limits are being decided. */
const undecided = new WeakSet<unknown[]>();

export const rpc: Transport = {
  rawOf: contextOf,
  originOf: (args) => ({
    headers: grpcMetadataOf(args)?.getMap(),
    call: grpcCallOf(args),
    body: args[0],
    // The payload is the sender's to write, so no user is taken from it.
    user: (contextOf(args) as Pick<Origin, 'user'> | undefined)?.user,
  }),
  // All the handlers of an event share its payload and its context.
  anchorOf: (args) => addedAnchor(args, Math.max(args.length, POSITIONS_READ)),
  watchResponse: watchStreamResponse,
  watchClient(args, onLeave) {
    // An event goes on without its sender. It only leaves a line, so that its server can close.
    if (handlersOfEvent(args[1]))
      return whenClosing(args[1], () => undecided.has(args) && onLeave());
    return watchCaller(args, onLeave) ?? watchTcpClient(args[1], onLeave);
  },
  deliver(exception, host) {
    const args = host.getArgs();
    if (grpcMetadataOf(args)) return failCall(exception, args);
    const handled = refuseEvent(exception, args[1]);
    if (handled) return handled;
    // The error is its answer, and the handler that would have acknowledged it has not.
    takeDelivery(args[1])?.acknowledge();
    return throwError(() => replyOf(exception));
  },
};

function watchTcpClient(context: unknown, onLeave: () => void): (() => void) | undefined {
  const socket = (context as Partial<TcpContext> | undefined)?.getSocketRef?.().socket;
  if (!(socket instanceof Socket)) return undefined;
  if (socket.destroyed) onLeave();
  return whenClosed(socket, onLeave);
}

/**
 * Attends to a message while its limits are being decided. A Kafka consumer stays in its group
 * however long that takes. On gRPC an exception gets what a client reads of an error, in case a
 * filter of the app passes it on as it is.
 */
export async function whileDeciding(args: unknown[], answer: Promise<boolean>): Promise<boolean> {
  // A heartbeat that fails now fails again after the handler, where kafkajs deals with it.
  const stop = isKafka(args[1]) ? keepInGroup(args[1], () => {}) : undefined;
  undecided.add(args);
  try {
    return await answer;
  } catch (error) {
    if (isOwnException(error) && grpcMetadataOf(args)) addGrpcStatus(error, args);
    throw error;
  } finally {
    undecided.delete(args);
    stop?.();
  }
}
