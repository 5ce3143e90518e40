import { BadRequestException, type ExecutionContext } from '@nestjs/common';

/** What a policy's functions know of a request. It is the same on every transport. */
// oxlint-disable-next-line typescript/no-explicit-any -- so that `({ body }) => body.prompt` compiles
export interface RateLimitRequest<Body = any, User = any> {
  /**
   * The caller's address without its port. An IPv6 caller is its prefix, such as `2001:db8::/56`.
   * It is `'unknown'` where there is none, as in a microservice.
   */
  readonly ip: string;
  /** The caller's own address, without its port and not cut to a prefix, as for an allow list. */
  readonly address: string;
  /** The method of the HTTP request or of a socket's handshake, and else `''`. */
  readonly method: string;
  /** The path of the same request, without its query, and else `''`. */
  readonly path: string;
  /** `'Class.method'`, or `''` in a call to `LimiterService`. */
  readonly handler: string;
  /** Who the caller is. A function that reads this is asked after the app's guards. */
  readonly user: User;
  /** With names in lower case. For a socket they are its handshake's, and for gRPC its metadata. */
  readonly headers: Readonly<Record<string, string | undefined>>;
  /** The route's parameters. Empty off HTTP. */
  readonly params: Readonly<Record<string, string>>;
  /** The query of the URL, or of a socket's handshake. */
  // oxlint-disable-next-line typescript/no-explicit-any -- its shape depends on the query parser
  readonly query: Readonly<Record<string, any>>;
  /** The HTTP body before any pipe (`{}` when absent), the GraphQL arguments, or the payload. */
  readonly body: Body;
  /** The platform's request, socket or message context. Reading it is like reading `user`. */
  // oxlint-disable-next-line typescript/no-explicit-any -- its type depends on the platform
  readonly raw: any;
  /** Absent in a call to `LimiterService`. Reading it is like reading `user`. */
  readonly context: ExecutionContext | undefined;
}

/** A function of the request. It may be async. */
export type FromRequest<Result, Body = RequestBody, User = RequestUser> = (
  request: RateLimitRequest<Body, User>,
) => Result | PromiseLike<Result>;

export type RequestBody = RateLimitRequest['body'];
export type RequestUser = RateLimitRequest['user'];

/** The address of a caller that has none. All such callers share a budget. */
export const UNKNOWN_ADDRESS = 'unknown';

/** The 400 for a request that no cost or key can be worked out for. */
export class BadInputException extends BadRequestException {
  constructor(message: string, cause?: unknown) {
    super(message, { cause, description: 'Bad Request' });
  }

  /** What a GraphQL server sends with the error, also after a filter of the app has rethrown it. */
  get extensions(): { code: string } {
    return { code: 'BAD_REQUEST' };
  }
}
