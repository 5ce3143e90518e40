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

function rawOf(args: unknown[]): Origin | undefined {
  const { req, extra, request, reply } = contextOf(args);
  return req?.extra?.request ?? extra?.request ?? req ?? request ?? reply?.request;
}

/** Apollo's driver gives every `HttpException` of an unusual status the code of a crash. */
export function toGraphqlError(exception: HttpException): Error {
  const { message, ...extensions } = payloadOf(exception);
  return Object.assign(new IntrinsicException(message, { cause: exception }), { extensions });
}

export const graphql: Transport = {
  rawOf,
  originOf(args) {
    const { req, extra, user } = contextOf(args);
    const raw = rawOf(args);
    return {
      headers: raw?.headers,
      socket: raw?.socket,
      ip: raw?.ip,
      params: raw?.params,
      query: raw?.query,
      body: args.at(-3),
      user: raw?.user ?? req?.user ?? user ?? (req?.extra ?? extra)?.user,
    };
  },
  // The `info` of a field, which each alias has its own of.
  anchorOf: (args) => args.at(-1) as object,
  deliver(exception) {
    throw toGraphqlError(exception);
  },
};
