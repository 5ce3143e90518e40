import type { ExecutionContext } from '@nestjs/common';
import { EarlyRequest, LATER } from '../policy/early-request.js';
import { BadInputException, type RateLimitRequest, UNKNOWN_ADDRESS } from '../policy/request.js';
import { AddressKeys } from './address/address-key.js';
import type { AddressReader } from './address/address-reader.js';
import { pathOf } from './request-path.js';
import type { Origin } from './transport.js';

/** What all the views of one request have in common. */
export interface RequestFacts {
  readonly raw: unknown;
  readonly context: ExecutionContext | undefined;
  /** `Class.method`, or `''`. */
  readonly handler: string;
  /** The caller's address as it was written, kept here by the first view that reads it. */
  address: string | undefined;
}

/** Where a view reads a request from. */
export interface RequestSource extends RequestFacts {
  /** Reads afresh, since guards add the user. */
  origin(): Origin;
}

const WHOLE_ADDRESSES = new AddressKeys(128);

/** Any key that stood in for the address would be a second budget for whoever hangs up. */
function hungUp(): never {
  throw new BadInputException('The connection closed before its address could be read');
}

const HUNG_UP: PropertyDescriptor = { get: hungUp, enumerable: false };

function keyOf(address: string | undefined, keys: AddressKeys): string {
  if (address === UNKNOWN_ADDRESS) return address;
  return keys.keyOf(address ?? hungUp()) ?? UNKNOWN_ADDRESS;
}

/** The view before the app's guards. It reads a field only when asked: most limits need one. */
export class LazyEarlyRequest extends EarlyRequest {
  readonly #source: RequestSource;
  readonly #origin: Origin;
  readonly #addresses: AddressReader;

  constructor(source: RequestSource, addresses: AddressReader) {
    super();
    this.#source = source;
    this.#origin = source.origin();
    this.#addresses = addresses;
    // A socket that has been asked once still knows its peer after it has closed.
    // oxlint-disable-next-line no-unused-expressions
    this.#origin.socket?.remoteAddress;
  }

  read(field: string | symbol): unknown {
    const origin = this.#origin;
    if (field === 'ip' || field === 'address') {
      const keys = field === 'ip' ? this.#addresses.keys : WHOLE_ADDRESSES;
      return keyOf((this.#source.address ??= this.#addresses.addressOf(origin)), keys);
    }
    if (field === 'user' || field === 'raw' || field === 'context') return LATER;
    if (field === 'method') return origin.method ?? '';
    if (field === 'path') return pathOf(origin);
    if (field === 'handler') return this.#source.handler;
    if (field === 'headers' || field === 'params' || field === 'query' || field === 'body')
      return origin[field] ?? {};
    return Reflect.get(Object.prototype, field);
  }

  knownSoFar(): RateLimitRequest {
    const origin = this.#source.origin();
    return new KnownRequest(this.#source, origin, this.#addresses, origin.user);
  }
}

/** The view after the guards, and in the service. A copy made by spreading has all its fields. */
export class KnownRequest implements RateLimitRequest {
  /** What few apps read is worked out when asked. Spreading takes only getters of the object's own. */
  static readonly #ADDRESS: PropertyDescriptor = {
    enumerable: true,
    get(this: KnownRequest): string {
      return keyOf(this.#address, WHOLE_ADDRESSES);
    },
  };

  static readonly #PATH: PropertyDescriptor = {
    enumerable: true,
    get(this: KnownRequest): string {
      return pathOf(this.#origin);
    },
  };

  declare readonly address: string;
  declare readonly path: string;
  readonly ip: string;
  readonly method: string;
  readonly handler: string;
  readonly headers: RateLimitRequest['headers'];
  readonly params: RateLimitRequest['params'];
  readonly query: RateLimitRequest['query'];
  readonly body: unknown;
  readonly raw: unknown;
  readonly context: ExecutionContext | undefined;

  readonly #origin: Origin;
  readonly #address: string | undefined;

  constructor(
    source: RequestFacts,
    origin: Origin,
    addresses: AddressReader,
    readonly user: unknown,
  ) {
    const address = (this.#address = source.address ??= addresses.addressOf(origin));
    this.ip = address === undefined ? '' : keyOf(address, addresses.keys);
    this.method = origin.method ?? '';
    this.handler = source.handler;
    this.headers = origin.headers ?? {};
    this.params = origin.params ?? {};
    this.query = origin.query ?? {};
    this.body = origin.body ?? {};
    this.raw = source.raw;
    this.context = source.context;
    this.#origin = origin;
    // Defining a getter costs more than all the rest, so a value that is at hand is assigned.
    if (origin.url === undefined && !('path' in origin)) this.path = '';
    else Object.defineProperty(this, 'path', KnownRequest.#PATH);
    if (address === undefined) Object.defineProperties(this, { ip: HUNG_UP, address: HUNG_UP });
    else if (this.ip.includes('/')) Object.defineProperty(this, 'address', KnownRequest.#ADDRESS);
    else this.address = this.ip;
  }

  static isConnected(request: RateLimitRequest): boolean {
    return request.context !== undefined || (#origin in request && !!request.#origin.socket);
  }
}
