import { Redis } from 'ioredis';
import { MemoryStore, PostgresStore, type RateLimitStore, RedisStore } from 'nestjs-token-limiter';
import { Pool } from 'pg';

/** A store never closes the client that it was given, so this does when the app shuts down. */
export class StoreConnection {
  readonly store: RateLimitStore;
  private readonly redis?: Redis;
  private readonly pool?: Pool;

  constructor(url: string | undefined) {
    if (url === undefined) {
      this.store = new MemoryStore();
    } else if (/^rediss?:\/\//.test(url)) {
      this.redis = new Redis(url);
      this.store = new RedisStore(this.redis);
    } else if (/^postgres(ql)?:\/\//.test(url)) {
      this.pool = new Pool({ connectionString: url });
      this.store = new PostgresStore(this.pool);
    } else {
      throw new Error('STORE_URL must start with redis://, rediss:// or postgres://');
    }
  }

  async onApplicationShutdown(): Promise<void> {
    this.redis?.disconnect();
    await this.pool?.end();
  }
}
