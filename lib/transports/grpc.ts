import { EventEmitter } from 'node:events';
import { Stream } from 'node:stream';
import type { HttpException } from '@nestjs/common';
import { type Observable, of, throwError } from 'rxjs';
import { LONGEST_TIMER_MS } from '../core/background.js';
import { payloadOf } from './error-payload.js';
import { type OnResponseEnd, type Origin, whenCancelled } from './transport.js';

/** What is used of grpc-js's `Metadata`. */
export interface Metadata {
  getMap(): Origin['headers'];
  set(key: string, value: string): void;
}

/** What is used of any of grpc-js's calls. */
interface Call {
  getPeer?(): string;
  getDeadline?(): Date | number;
}

/** A `@GrpcStreamCall` handler gets this, and a callback if there is only one reply. */
interface StreamCall extends Stream {
  metadata: Metadata;
  cancelled: boolean;
}

interface GrpcError {
  code: number;
  message: string;
  metadata: Metadata;
}

const DO_NOT_RETRY = -1;

/** By HTTP status: INVALID_ARGUMENT, RESOURCE_EXHAUSTED and UNAVAILABLE. */
const STATUS: Record<number, number> = { 400: 3, 429: 8, 503: 14 };

/** No payload that a sender writes can be a stream. */
function streamCallOf([first]: unknown[]): StreamCall | undefined {
  return first instanceof Stream && 'metadata' in first ? (first as StreamCall) : undefined;
}

/** Returns undefined for a message of another transporter. */
export function grpcMetadataOf(args: unknown[]): Metadata | undefined {
  const context = (streamCallOf(args)?.metadata ?? args[1]) as Partial<Metadata> | undefined;
  return context?.getMap ? (context as Metadata) : undefined;
}

/** Returns undefined for a message of another transporter. */
export function grpcCallOf(args: unknown[]): Call | undefined {
  return grpcMetadataOf(args) && ((streamCallOf(args) ?? args[2]) as Call | undefined);
}

/** Returns what the exception filter is to return. */
export function failCall(exception: HttpException, args: unknown[]): Observable<undefined> {
  const error = toGrpcError(exception, args);
  const call = streamCallOf(args);
  if (!call) return throwError(() => error);
  // Nest 10 would leave the error of a `@GrpcStreamCall` unsent and unhandled, which ends the process.
  const respond = args[1];
  if (typeof respond === 'function') respond(error);
  else call.emit('error', error);
  return of(undefined);
}

/** A gRPC error has only a number, a text and metadata. */
function toGrpcError(exception: HttpException, args: unknown[]): GrpcError {
  const { message, code, retryAfterMs } = payloadOf(exception);
  // This spares importing a package that an app may not have.
  const metadata = new ((grpcMetadataOf(args) as Metadata).constructor as new () => Metadata)();
  metadata.set('code', code);
  if (retryAfterMs) metadata.set('retry-after-ms', String(retryAfterMs));
  if (retryAfterMs !== undefined)
    metadata.set('grpc-retry-pushback-ms', String(pushbackOf(retryAfterMs ?? Infinity, args)));
  return { code: STATUS[exception.getStatus()], message, metadata };
}

/**
 * What a client's retry policy obeys. A retry after the call's deadline would only turn the refusal
 * into a timeout, and grpc-js would retry at once where the wait is too long for a timer.
 */
function pushbackOf(waitMs: number, args: unknown[]): number {
  const leftMs = Number(grpcCallOf(args)?.getDeadline?.() ?? Infinity) - Date.now();
  return waitMs < Math.min(leftMs, LONGEST_TIMER_MS) ? waitMs : DO_NOT_RETRY;
}

/** Makes an exception a gRPC error too. The fields are hidden, so that logs stay as they were. */
export function addGrpcStatus(exception: HttpException, args: unknown[]): void {
  const { code, metadata } = toGrpcError(exception, args);
  Object.defineProperties(exception, {
    code: { value: code, configurable: true, writable: true },
    metadata: { value: metadata, configurable: true, writable: true },
  });
}

/** Other handlers get grpc-js's call after the payload and the metadata. */
export function watchCaller(args: unknown[], onLeave: () => void): (() => void) | undefined {
  const call = args[2];
  if (!grpcMetadataOf(args) || !(call instanceof EventEmitter)) return undefined;
  if ('cancelled' in call && call.cancelled) onLeave();
  return whenCancelled(call, onLeave);
}

/** A `@GrpcStreamCall` handler returns at once, and answers later through its arguments. */
export function watchStreamResponse(args: unknown[], onEnd: OnResponseEnd): boolean {
  const call = streamCallOf(args);
  if (!call) return false;
  let hasEnded = false;
  const end: OnResponseEnd = (status) => {
    if (!hasEnded) onEnd(status);
    hasEnded = true;
  };
  if (call.cancelled) end(undefined);
  call
    .on('error', () => end(500))
    .on('finish', () => end(200))
    .on('cancelled', () => end(undefined));
  const respond = args[1];
  if (typeof respond === 'function') {
    args[1] = (error: unknown, ...reply: unknown[]): unknown => {
      end(error ? 500 : 200);
      return respond(error, ...reply);
    };
  }
  return true;
}
