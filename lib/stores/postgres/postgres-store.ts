import { invalid } from '../../core/bounds.js';
import { readFields } from '../../core/loose-input.js';
import { surviveErrorEvents } from '../shared/error-events.js';
import { openSharedStore } from '../shared/open-shared-store.js';
import { RateLimitStore, type Store, type StoreSettings } from '../store.js';
import { PostgresDriver } from './postgres-driver.js';
import type { Pool } from './session.js';
import { Statements } from './statements.js';

/** A `Pool` from the `pg` package. */
export interface PostgresPool {
  /** Tells a pool from a single client. */
  readonly totalCount: number;
  /** Lends a connection, which the store gives back. */
  connect(): Promise<unknown>;
}

/** Options of {@link PostgresStore}. */
export interface PostgresStoreOptions {
  /** `name` or `schema.name`, whose case is kept. Defaults to `'rate_limits'`. */
  table?: string;
}

/** PostgreSQL cuts a longer name short without an error. */
const MAX_NAME_BYTES = 63;

/**
 * Shares budgets between processes through PostgreSQL 12 or later. It decides by the server's
 * clock, creates its table if that is missing, and clears expired rows.
 *
 * @example
 * RateLimitModule.forRoot({ store: new PostgresStore(new Pool({ connectionString })) });
 */
export class PostgresStore extends RateLimitStore {
  readonly kind = 'postgresql';
  readonly #pool: Pool;
  readonly #statements: Statements;

  /** @param pool Your own pool. The store never ends it. */
  constructor(pool: PostgresPool, options: PostgresStoreOptions = {}) {
    super();
    if (typeof pool?.connect !== 'function' || !('totalCount' in pool)) {
      // Only the kind of value is shown, since a URL or a client holds a password.
      throw invalid('The pool of a PostgresStore', 'a Pool from pg, not a Client', typeof pool);
    }
    const { table = 'rate_limits' } = readFields(options, ['table'], 'PostgresStore options');
    const path = typeof table === 'string' ? table.trim().split('.') : [];
    if (path.length === 0 || path.length > 2 || !path.every(isName)) {
      throw invalid(
        'table',
        `'name' or 'schema.name', each of 1 to ${MAX_NAME_BYTES} bytes`,
        table,
      );
    }
    this.#statements = new Statements(path);
    this.#pool = pool as unknown as Pool;
    surviveErrorEvents(this.#pool);
  }

  /** @internal */
  open(settings: StoreSettings): Store {
    const driver = new PostgresDriver(this.#pool, this.#statements, settings.timeoutMs);
    return openSharedStore(driver, settings);
  }
}

function isName(name: string): boolean {
  return name !== '' && !name.includes('\0') && Buffer.byteLength(name) <= MAX_NAME_BYTES;
}
