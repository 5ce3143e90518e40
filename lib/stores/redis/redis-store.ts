import { invalid } from '../../core/bounds.js';
import { optionalReader, readFields, readFlag } from '../../core/loose-input.js';
import { SharedStore } from '../shared/shared-store.js';
import { RateLimitStore, type Store, type StoreSettings } from '../store.js';
import { type Connection, connectionOf } from './connection.js';
import { Durability } from './durability.js';
import { RedisDriver } from './redis-driver.js';

/** A client from ioredis, iovalkey or node-redis: single, Sentinel or Cluster. */
export type RedisClient =
  { evalsha(...args: never[]): unknown } | { evalSha(...args: never[]): unknown };

/** Options of {@link RedisStore}. */
export interface RedisStoreOptions {
  /** Starts every key. Apps share budgets if they share a prefix. Defaults to `'rate-limit:'`. */
  prefix?: string;
  /** Lets quotas run on a server that evicts keys, or a Sentinel client that misses failovers. */
  allowDataLoss?: boolean | string;
}

/**
 * Shares budgets between processes through Redis 6 or later, or Valkey. It decides by the server's
 * clock. Every key that it writes expires, but for a lifetime quota.
 *
 * @example
 * RateLimitModule.forRoot({ store: new RedisStore(new Redis(process.env.REDIS_URL)) });
 */
export class RedisStore extends RateLimitStore {
  readonly kind = 'redis';
  readonly #connection: Connection;
  readonly #prefix: string;
  readonly #allowsDataLoss: boolean;

  /** @param client Your own client. The store never closes it. */
  constructor(client: RedisClient, options: RedisStoreOptions = {}) {
    super();
    const fields = readFields(options, ['prefix', 'allowDataLoss'], 'RedisStore options');
    const { prefix = 'rate-limit:' } = fields;
    if (typeof prefix !== 'string' || /[{}]/.test(prefix)) {
      throw invalid('prefix', 'a string without braces, which would choose a Cluster slot', prefix);
    }
    this.#prefix = prefix.trim();
    this.#allowsDataLoss = optionalReader(fields, 'RedisStore')('allowDataLoss', false, readFlag);
    this.#connection = connectionOf(client);
  }

  /** @internal */
  open(settings: StoreSettings): Store {
    const [connection, prefix] = [this.#connection, this.#prefix];
    const durability = this.#allowsDataLoss ? undefined : new Durability(connection, prefix);
    const driver = new RedisDriver(connection, prefix, settings.timeoutMs, durability);
    return new SharedStore(driver, settings);
  }
}
