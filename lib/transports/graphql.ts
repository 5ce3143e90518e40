import { EventEmitter } from 'node:events';
import * as nest from '@nestjs/common';
import { payloadOf } from './error-payload.js';
import { headerTargetOf } from './http.js';
import { pathOf } from './request-path.js';
import { type HeaderTarget, type Origin, type Transport, whenClosed } from './transport.js';

/** What graphql-ws knows of a connection. Nest's Apollo driver puts it in the place of `req`. */
interface Connection {
  extra?: { request?: Origin; user?: unknown };
}

interface ResolverContext extends Connection {
  req?: Origin & Connection;
  /** Mercurius, on a subscription. */
  request?: Origin;
  reply?: { request?: Origin };
  res?: unknown;
  user?: unknown;
}

/** A reference resolver has no arguments: it gets `(reference, context, info)`. */
const contextOf = (args: unknown[]): ResolverContext => args.at(-2) ?? {};

/** An app may put a `req` of its own making in the context, which has no address. */
function requestIn({ req, extra, request, reply }: ResolverContext): Origin | undefined {
  const requests = [req?.extra?.request, extra?.request, req, request, reply?.request];
  return requests.find((each) => each?.socket) ?? req ?? request;
}

function originIn(context: ResolverContext, body?: unknown): Origin {
  const { req, extra } = context;
  const request = requestIn(context) ?? {};
  const { headers, socket, method, params } = request;
  const user = request.user ?? req?.user ?? context.user ?? (req?.extra ?? extra)?.user;
  // Express works these three out anew each time, and few limits read them.
  return Object.defineProperties(
    { headers, socket, method, params, body, user },
    {
      ip: { get: () => request.ip },
      query: { get: () => request.query },
      path: { get: () => pathOf(request) },
    },
  );
}

/** Returns undefined for an object that is not a graphql-ws connection. */
export function originOfConnection(caller: Connection): Origin | undefined {
  return caller.extra?.request ? originIn(caller) : undefined;
}

/** Apollo on Fastify gives a resolver the request alone, and that has no way to its reply. */
const replies = new WeakMap<object, unknown>();

/** Fastify's `onRequest` hook. */
export function rememberReply(request: object, reply: unknown, next: () => void): void {
  replies.set(request, reply);
  next();
}

/** Returns undefined for an operation over a WebSocket, and wherever the context hides the reply. */
function headersOf(args: unknown[]): HeaderTarget | undefined {
  const context = contextOf(args);
  const request: (Origin & { res?: unknown }) | undefined = requestIn(context);
  if (request?.headers?.upgrade?.toLowerCase() === 'websocket') return undefined;
  const reply = request?.res ?? context.reply ?? context.res ?? (request && replies.get(request));
  const response = reply ? headerTargetOf(reply) : undefined;
  return typeof response?.setHeader === 'function' ? response : undefined;
}

/** Nest logs no error of this class. Nest 10 lacks it. */
const QuietError =
  (Reflect.get(nest, 'IntrinsicException') as ErrorConstructor | undefined) ?? Error;

/** Apollo's driver gives every `HttpException` of an unusual status the code of a crash. */
export function toGraphqlError(exception: nest.HttpException): Error {
  const { message, ...extensions } = payloadOf(exception);
  return Object.assign(new QuietError(message, { cause: exception }), { extensions });
}

export const graphql: Transport = {
  rawOf: (args) => requestIn(contextOf(args)),
  originOf: (args) => originIn(contextOf(args), args.at(-3)),
  // Each alias of a field has its own `info`, but the references of one query share theirs.
  anchorOf: (args) => (args[3] ?? args[0]) as object,
  headersOf,
  sharesResponse: true,
  watchClient(args, onLeave) {
    const socket = requestIn(contextOf(args))?.socket;
    if (socket?.destroyed) onLeave();
    return socket instanceof EventEmitter ? whenClosed(socket, onLeave) : undefined;
  },
  deliver(exception) {
    throw toGraphqlError(exception);
  },
};
