import type { ExecutionContext } from '@nestjs/common';
import { BadInputException } from '../policy/bad-input.exception.js';
import { EarlyRequest } from '../policy/early-request.js';
import type { RateLimitRequest } from '../policy/request.js';
import type { AddressReader } from './address/address-reader.js';
import type { Origin } from './transport.js';

/** Any key that stood in for the address would be a second budget for whoever hangs up. */
function hungUp(): never {
  throw new BadInputException('The connection closed before its address could be read');
}

/** The view before the app's guards. It reads a field only when asked: most limits need one. */
export class LazyEarlyRequest extends EarlyRequest {
  readonly #origin: Origin;
  readonly #addresses: AddressReader;
  #ip: string | undefined;

  constructor(origin: Origin, addresses: AddressReader) {
    super();
    this.#origin = origin;
    this.#addresses = addresses;
    // A socket that has been asked once still knows its peer after it has closed.
    // oxlint-disable-next-line no-unused-expressions
    origin.socket?.remoteAddress;
  }

  get ip(): string {
    return (this.#ip ??= this.#addresses.addressOf(this.#origin) ?? hungUp());
  }

  get headers(): RateLimitRequest['headers'] {
    return this.#origin.headers ?? {};
  }

  get params(): RateLimitRequest['params'] {
    return this.#origin.params ?? {};
  }

  get query(): RateLimitRequest['query'] {
    return this.#origin.query ?? {};
  }

  get body(): unknown {
    return this.#origin.body ?? {};
  }
}

/** The view after the guards, and in the service. It is plain data. */
export class KnownRequest implements RateLimitRequest {
  readonly ip: string;
  readonly headers: RateLimitRequest['headers'];
  readonly params: RateLimitRequest['params'];
  readonly query: RateLimitRequest['query'];
  readonly body: unknown;

  constructor(
    origin: Origin,
    addresses: AddressReader,
    readonly user: unknown,
    readonly raw: unknown,
    readonly context: ExecutionContext | undefined,
  ) {
    const ip = addresses.addressOf(origin);
    this.ip = ip ?? '';
    if (ip === undefined) Object.defineProperty(this, 'ip', { get: hungUp, enumerable: false });
    this.headers = origin.headers ?? {};
    this.params = origin.params ?? {};
    this.query = origin.query ?? {};
    this.body = origin.body ?? {};
  }
}
