import { type HttpException, IntrinsicException } from '@nestjs/common';
import { payloadOf } from './error-payload.js';
import type { Origin, Transport } from './transport.js';

/** What graphql-ws knows of a connection. Nest's Apollo driver puts it in the place of `req`. */
interface Connection {
  extra?: { request?: Origin; user?: unknown };
}

interface ResolverContext extends Connection {
  req?: Origin & Connection;
  /** Mercurius, on a subscription. */
  request?: Origin;
  reply?: { request?: Origin };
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
  const { req, extra, user } = context;
  const request = requestIn(context);
  return {
    headers: request?.headers,
    socket: request?.socket,
    ip: request?.ip,
    params: request?.params,
    query: request?.query,
    body,
    user: request?.user ?? req?.user ?? user ?? (req?.extra ?? extra)?.user,
  };
}

/** Gives nothing for an object that is not a graphql-ws connection. */
export function originOfConnection(caller: Connection): Origin | undefined {
  return caller.extra?.request ? originIn(caller) : undefined;
}

/** Apollo's driver gives every `HttpException` of an unusual status the code of a crash. */
export function toGraphqlError(exception: HttpException): Error {
  const { message, ...extensions } = payloadOf(exception);
  return Object.assign(new IntrinsicException(message, { cause: exception }), { extensions });
}

export const graphql: Transport = {
  rawOf: (args) => requestIn(contextOf(args)),
  originOf: (args) => originIn(contextOf(args), args.at(-3)),
  // Each alias of a field has its own `info`, but the references of one query share theirs.
  anchorOf: (args) => (args[3] ?? args[0]) as object,
  deliver(exception) {
    throw toGraphqlError(exception);
  },
};
