import { invalid } from '../../core/bounds.js';
import { readFields } from '../../core/loose-input.js';
import { SharedStore } from '../shared/shared-store.js';
import { RateLimitStore, type Store, type StoreSettings } from '../store.js';
import { type Connection, connectionOf } from './connection.js';
import { RedisDriver } from './redis-driver.js';

/** A client from ioredis, iovalkey or node-redis: single, Sentinel or Cluster. */
export type RedisClient =
  { evalsha(...args: never[]): unknown } | { evalSha(...args: never[]): unknown };

/** Options of {@link RedisStore}. */
export interface RedisStoreOptions {
  /** Starts every key. Apps share budgets if they share a prefix. Defaults to `'rate-limit:'`. */
  prefix?: string;
}

/**
 * Shares budgets between processes through Redis 7 or later, or Valkey. It decides by the server's
 * clock, and every key that it writes expires.
 *
 * @example
 * RateLimitModule.forRoot({ store: new RedisStore(new Redis(process.env.REDIS_URL)) });
 */
export class RedisStore extends RateLimitStore {
  readonly kind = 'redis';
  readonly #connection: Connection;
  readonly #prefix: string;

  /** @param client Your own client. The store never closes it. */
  constructor(client: RedisClient, options: RedisStoreOptions = {}) {
    super();
    const { prefix = 'rate-limit:' } = readFields(options, ['prefix'], 'RedisStore options');
    if (typeof prefix !== 'string' || /[{}]/.test(prefix)) {
      throw invalid('prefix', 'a string without braces, which would choose a Cluster slot', prefix);
    }
    this.#prefix = prefix.trim();
    this.#connection = connectionOf(client);
  }

  /** @internal */
  open(settings: StoreSettings): Store {
    const driver = new RedisDriver(this.#connection, this.#prefix, settings.timeoutMs);
    return new SharedStore(driver, settings);
  }
}
