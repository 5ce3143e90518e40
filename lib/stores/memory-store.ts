import { type Clock, steadyClock } from '../core/clock.js';
import { DEFAULT_MAX_KEYS, Keyspace } from '../core/keyspace/keyspace.js';
import type { TallyTable } from '../core/keyspace/tally-table.js';
import { readFields, readWhole } from '../core/loose-input.js';
import { logger } from '../log.js';
import type { Budget, Claim } from './claim.js';
import { type Account, type Accounts, perform } from './ledger.js';
import { isMarker, withMarkers } from './markers.js';
import { type Operation, RateLimitStore, type Store, type StoreSettings } from './store.js';

/** Options of {@link MemoryStore}. */
export interface MemoryStoreOptions {
  /**
   * How many keys to hold, over all limits. Past that the store forgets keys of the limit that has
   * most, least used first. It spares slots, `'global'` keys and, while it can, quotas and ids.
   * Defaults to 1,000,000.
   */
  maxKeys?: number | string;
}

/** The most that the tables can hold before one of their maps passes V8's limit. */
const MAX_KEYS = 200_000_000;

/** The table of all markers. No budget has this id. */
const MARKERS = '';

/** What a `MemoryStore` opens to. It decides at once. */
class LocalStore implements Store, Accounts {
  private keyspace: Keyspace;
  private hasWarned = false;
  /** Most calls are on the same budget as the one before, which spares looking up its table. */
  private lastBudget: Budget | undefined = undefined;
  private lastTable: TallyTable | undefined = undefined;

  constructor(
    public clock: Clock = steadyClock,
    private readonly maxKeys: number = DEFAULT_MAX_KEYS,
  ) {
    this.keyspace = this.newKeyspace();
  }

  run(operation: Operation, claims: readonly Claim[]): void {
    const now = this.clock();
    const isAdjustment = operation === 'record' || operation === 'credit';
    perform(this, operation, isAdjustment ? withMarkers(claims) : claims, now);
    this.keyspace.trim(now);
  }

  open(claim: Claim): Account {
    const { lastTable } = this;
    // A table that has run empty has left the keyspace.
    const isSame = claim.budget === this.lastBudget && (lastTable as TallyTable).size > 0;
    return isSame ? (lastTable as TallyTable).open(claim.key) : this.openOther(claim);
  }

  clear(): void {
    this.keyspace = this.newKeyspace();
    this.lastBudget = this.lastTable = undefined;
  }

  private openOther(claim: Claim): Account {
    const { budget, key } = claim;
    const { id, algorithm, windowMs } = budget;
    // Each marker has a budget of its own, which is not worth a table.
    if (isMarker(claim))
      return this.keyspace.table(MARKERS, algorithm, windowMs, 'durable').open(`${id} ${key}`);
    const retention = budget.holdsSlots ? 'pinned' : claim.calendar ? 'durable' : 'ordinary';
    this.lastBudget = budget;
    return (this.lastTable = this.keyspace.table(id, algorithm, windowMs, retention)).open(key);
  }

  private newKeyspace(): Keyspace {
    return new Keyspace(
      this.maxKeys,
      () => this.clock(),
      () => this.warnOnce(),
    );
  }

  private warnOnce(): void {
    if (this.hasWarned) return;
    this.hasWarned = true;
    logger.warn(
      `The memory store holds ${this.maxKeys} keys, and now forgets those that have used least. ` +
        'Raise maxKeys in new MemoryStore(), or use a shared store.',
    );
  }
}

/** Keeps budgets in this process and decides synchronously. It is the default store. */
export class MemoryStore extends RateLimitStore {
  readonly kind = 'memory';
  readonly #local: LocalStore;

  constructor(options: MemoryStoreOptions = {}) {
    super();
    const { maxKeys = DEFAULT_MAX_KEYS } = readFields(options, ['maxKeys'], 'MemoryStore options');
    this.#local = new LocalStore(steadyClock, readWhole(maxKeys, 1, MAX_KEYS, 'maxKeys'));
  }

  /** Forgets every charge and block, as between two tests. */
  clear(): void {
    this.#local.clear();
  }

  /** @internal */
  open({ clock = steadyClock }: StoreSettings): Store {
    this.#local.clock = clock;
    return this.#local;
  }
}
