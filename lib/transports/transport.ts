import type { EventEmitter } from 'node:events';
import type { ServerResponse } from 'node:http';
import type { Socket } from 'node:net';
import type { ArgumentsHost, HttpException } from '@nestjs/common';
import { sharedListener } from '../core/shared-listener.js';
import type { RateLimitRequest } from '../policy/request.js';

export type TransportName = 'http' | 'graphql' | 'ws' | 'rpc';

/** Where a request came from and what it carries. An Express or Fastify request is one as it is. */
export interface Origin {
  readonly headers?: RateLimitRequest['headers'];
  readonly socket?: Partial<Pick<Socket, 'remoteAddress' | 'localPort' | 'destroyed'>>;
  /** The platform's reading of the address, where it has made one. */
  readonly ip?: string;
  /** A gRPC call. Its peer is no caller's address, but decides whether a header is believed. */
  readonly call?: { getPeer?(): string };
  readonly method?: string;
  /** The request's target, as it was sent. */
  readonly url?: string;
  /** The router's reading of that, where it has made one. */
  readonly path?: string;
  readonly params?: RateLimitRequest['params'];
  readonly query?: RateLimitRequest['query'];
  readonly body?: unknown;
  readonly user?: unknown;
}

/** Node's own response, while its headers have not been sent. */
export type HeaderTarget = Pick<ServerResponse, 'setHeader' | 'removeHeader'>;

/** Is called once: with the HTTP status or its like, or with undefined if the client left first. */
export type OnResponseEnd = (status: number | undefined) => void;

/** Everything that differs between transports. `args` are the arguments that Nest passes round. */
export interface Transport {
  /** What `request.raw` is. */
  rawOf(args: unknown[]): unknown;
  /** Reads afresh, since guards add the user. */
  originOf(args: unknown[]): Origin;
  /**
   * An object that belongs to this one call, and that guards, interceptors and parameter
   * decorators can all reach from their own `args`.
   */
  anchorOf(args: unknown[]): object;
  /** Absent where a reply has no headers. Returns undefined once they have been sent. */
  headersOf?(args: unknown[]): HeaderTarget | undefined;
  /** Whether one response answers several calls, so that it is no refusal even if one of them is. */
  readonly sharesResponse?: boolean;
  /** Tells when the response has ended. Returns false where the result is the response. */
  watchResponse?(args: unknown[], onEnd: OnResponseEnd): boolean;
  /** Where no response shows it: tells when the client has left, and returns how to stop watching. */
  watchClient?(args: unknown[], onLeave: () => void): (() => void) | undefined;
  /** Sends one of this package's exceptions in the transport's own way, as a filter would. */
  deliver(exception: HttpException, host: ArgumentsHost, byDefault: () => unknown): unknown;
}

/** One connection may carry any number of calls, so they share a listener for each event. */
const whenEmitted = (event: string): ReturnType<typeof sharedListener<EventEmitter>> =>
  sharedListener<EventEmitter>((connection, listener) => connection.once(event, listener));

export const whenClosed = whenEmitted('close');
export const whenDisconnected = whenEmitted('disconnect');
export const whenCancelled = whenEmitted('cancelled');

class CallAnchor {}

/**
 * An anchor for a call none of whose arguments is sure to be its own. The first use adds one to
 * `args`, at an `index` where it moves nothing that Nest reads.
 */
export function addedAnchor(args: unknown[], index: number): object {
  const found = args.find((each) => each instanceof CallAnchor);
  if (found) return found;
  const anchor = new CallAnchor();
  args.length = Math.max(args.length, index);
  args.splice(index, 0, anchor);
  return anchor;
}
