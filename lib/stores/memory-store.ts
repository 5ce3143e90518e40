import { type Clock, steadyClock } from '../core/clock.js';
import { digest } from '../core/digest.js';
import { DEFAULT_MAX_KEYS, Keyspace } from '../core/keyspace/keyspace.js';
import { storedKey } from '../core/keyspace/stored-key.js';
import type { TallyTable } from '../core/keyspace/tally-table.js';
import { readFields, readWhole } from '../core/loose-input.js';
import { logger } from '../log.js';
import type { Account, Accounts } from './account.js';
import type { Budget, Claim } from './claim.js';
import { Book } from './holds/book.js';
import { ExpiringMap } from './holds/expiring-map.js';
import type { QuotaClaim } from './holds/quota-claim.js';
import { Ticket } from './holds/ticket.js';
import { perform } from './ledger.js';
import { isMarker, withMarkers } from './markers.js';
import type { Operation } from './operation.js';
import { RateLimitStore, type Store, type StoreSettings } from './store.js';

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
  private keyspace!: Keyspace;
  private books!: ExpiringMap<Book>;
  private tickets!: ExpiringMap<Ticket>;
  private hasWarned = false;
  /** Most calls are on the same budget as the one before, which spares looking up its table. */
  private lastBudget: Budget | undefined = undefined;
  private lastTable: TallyTable | undefined = undefined;

  constructor(
    public clock: Clock = steadyClock,
    private readonly maxKeys: number = DEFAULT_MAX_KEYS,
  ) {
    this.clear();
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

  openBook(claim: QuotaClaim): Book {
    const { books } = this;
    const key = bookKeyOf(claim);
    return (books.isEmpty ? undefined : books.get(key)) ?? this.newBook(key);
  }

  openTicket(claim: QuotaClaim, id: string): Ticket {
    const key = digest(JSON.stringify([bookKeyOf(claim), id]));
    return this.tickets.get(key) ?? this.newTicket(key);
  }

  clear(): void {
    const warn = (): void => this.warnOnce();
    this.keyspace = new Keyspace(this.maxKeys, () => this.clock(), warn);
    this.books = new ExpiringMap(this.maxKeys, warn);
    this.tickets = new ExpiringMap(this.maxKeys, warn);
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

  /** What it saves must not keep the claim alive, and with it a request. */
  private newBook(key: string): Book {
    return new Book((book, now) => this.books.save(key, book, now), false);
  }

  private newTicket(key: string): Ticket {
    return new Ticket((ticket) => this.tickets.save(key, ticket, this.clock()));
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

function bookKeyOf({ budget, key }: Claim): string {
  return `${budget.bookId}${storedKey(key)}`;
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
