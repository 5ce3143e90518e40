import type { ExecutionContext } from '@nestjs/common';
import { adopt, andThen, type MaybePromise } from '../core/maybe-promise.js';
import type { CallerReader } from '../limiter/caller-claims.js';
import type { EarlyRequest } from '../policy/early-request.js';
import type { RateLimitRequest } from '../policy/request.js';
import type { AddressReader } from './address/address-reader.js';
import { originOfConnection } from './graphql.js';
import { KnownRequest, LazyEarlyRequest } from './request-views.js';
import type { Origin } from './transport.js';
import { originOfSocket } from './ws.js';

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
    if (!this.findUser) return this.view(origin, origin.user, raw, context);
    return andThen(adopt(this.findUser(raw)), (user) => this.view(origin, user, raw, context));
  }

  view(origin: Origin, user: unknown, raw: unknown, context?: ExecutionContext): RateLimitRequest {
    return new KnownRequest(origin, this.addresses, user, raw, context);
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
