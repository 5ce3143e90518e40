import { invalid } from '../core/bounds.js';
import { adopt, andThen, type MaybePromise } from '../core/maybe-promise.js';
import type { CallerReader } from '../limiter/terms.js';
import type { RateLimitRequest } from '../policy/request.js';
import type { AddressReader } from './address/address-reader.js';
import { originOfConnection } from './graphql.js';
import { pathOf } from './request-path.js';
import { KnownRequest, type RequestFacts } from './request-views.js';
import type { Origin } from './transport.js';
import { originOfSocket } from './ws.js';

/** Makes the one view of a request that policies get on every transport. */
export class RequestReader implements CallerReader {
  /** @param findUser The `user` option. */
  constructor(
    readonly addresses: AddressReader,
    private readonly findUser: ((raw: unknown) => unknown) | undefined,
  ) {}

  /** The view after the app's guards. */
  late(source: RequestFacts, origin: Origin): MaybePromise<RateLimitRequest> {
    const { addresses, findUser } = this;
    if (!findUser) return new KnownRequest(source, origin, addresses, origin.user);
    return andThen(
      adopt(findUser(source.raw)),
      (user: unknown): RateLimitRequest => new KnownRequest(source, origin, addresses, user),
    );
  }

  requestOf(caller: object): MaybePromise<RateLimitRequest> {
    if (Array.isArray(caller) || caller instanceof Promise)
      throw invalid('The caller', 'a string, a number or a request', caller.constructor.name);
    if (caller instanceof KnownRequest || isCopyOfView(caller)) return caller;
    const origin = originOfSocket(caller) ?? originOfConnection(caller) ?? originOfRequest(caller);
    const source = { raw: caller, context: undefined, handler: '', address: undefined };
    // In `{ user }` the user is given, wherever the app keeps it on a real request.
    const isSketch = !origin.socket && 'user' in origin;
    return isSketch
      ? new KnownRequest(source, origin, this.addresses, origin.user)
      : this.late(source, origin);
  }

  addressKey(text: string): string {
    return (text.includes(':') && this.addresses.keys.keyOf(text)) || text;
  }

  isConnected(request: RateLimitRequest): boolean {
    return KnownRequest.isConnected(request);
  }
}

/** As in `{ ...req, user }`, where `req` is what a policy's function or an event was given. */
function isCopyOfView(caller: object): caller is RateLimitRequest {
  return 'handler' in caller && 'address' in caller && 'ip' in caller && 'context' in caller;
}

/**
 * A spread of an Express request has its socket but not its headers, which are behind a getter. It
 * would count as the proxy, so what it lacks is taken from the request itself.
 */
function originOfRequest(caller: Origin & { res?: { req?: Origin } }): Origin {
  const original = caller.headers ? undefined : caller.res?.req;
  if (!original) return caller;
  const { headers, ip, query } = original;
  return { ip, query, path: pathOf(original), ...caller, headers };
}
