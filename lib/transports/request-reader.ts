import type { ExecutionContext } from '@nestjs/common';
import { adopt, andThen, type MaybePromise } from '../core/maybe-promise.js';
import type { CallerReader } from '../limiter/caller-claims.js';
import { EarlyRequest } from '../policy/early-request.js';
import type { RateLimitRequest } from '../policy/request.js';
import type { AddressReader } from './address/address-reader.js';
import { originOfConnection } from './graphql.js';
import type { Origin } from './transport.js';
import { originOfSocket } from './ws.js';

/** Reads a field only when a function asks for it. Most limits need nothing but the address. */
class LazyEarlyRequest extends EarlyRequest {
  #ip: string | undefined;

  constructor(
    private readonly origin: Origin,
    private readonly addresses: AddressReader,
  ) {
    super();
  }

  get ip(): string {
    return (this.#ip ??= this.addresses.addressOf(this.origin));
  }

  get headers(): RateLimitRequest['headers'] {
    return this.origin.headers ?? {};
  }

  get params(): RateLimitRequest['params'] {
    return this.origin.params ?? {};
  }

  get query(): RateLimitRequest['query'] {
    return this.origin.query ?? {};
  }

  get body(): unknown {
    return this.origin.body ?? {};
  }
}

/** The requests that this package made, which a caller may hand back to the service. */
class KnownRequest implements RateLimitRequest {
  readonly ip: string;
  readonly headers: RateLimitRequest['headers'];
  readonly params: RateLimitRequest['params'];
  readonly query: RateLimitRequest['query'];
  readonly body: unknown;

  constructor(
    { ip, headers, params, query, body }: RateLimitRequest,
    readonly user: unknown,
    readonly raw: unknown,
    readonly context: ExecutionContext | undefined,
  ) {
    this.ip = ip;
    this.headers = headers;
    this.params = params;
    this.query = query;
    this.body = body;
  }
}

/** Makes the one view of a request that policies get on every transport. */
export class RequestReader implements CallerReader {
  /** @param findUser The `user` option. */
  constructor(
    private readonly addresses: AddressReader,
    private readonly findUser: ((raw: unknown) => unknown) | undefined,
  ) {}

  /** The view before the app's guards. */
  early(origin: Origin): EarlyRequest {
    return new LazyEarlyRequest(origin, this.addresses);
  }

  /** The view after them. */
  late(origin: Origin, raw: unknown, context?: ExecutionContext): MaybePromise<RateLimitRequest> {
    const user = this.findUser ? adopt(this.findUser(raw)) : origin.user;
    return andThen(user, (found) => this.view(origin, found, raw, context));
  }

  view(origin: Origin, user: unknown, raw: unknown, context?: ExecutionContext): RateLimitRequest {
    return new KnownRequest(this.early(origin), user, raw, context);
  }

  requestOf(caller: object): MaybePromise<RateLimitRequest> {
    if (caller instanceof KnownRequest) return caller;
    const origin = originOfCaller(caller);
    // In `{ user }` the user is given, wherever the app keeps it on a real request.
    const isSketch = !origin.socket && 'user' in origin;
    return isSketch ? this.view(origin, origin.user, caller) : this.late(origin, caller);
  }

  addressKey(text: string): string {
    return (text.includes(':') && this.addresses.keys.keyOf(text)) || text;
  }

  isConnected(caller: object): boolean {
    return caller instanceof KnownRequest || !!originOfCaller(caller).socket;
  }
}

function originOfCaller(caller: object): Origin {
  return originOfSocket(caller) ?? originOfConnection(caller) ?? (caller as Origin);
}
