import { digest } from '../../core/digest.js';
import { LONGEST_KEPT_WHOLE, ownCopy } from '../../core/keyspace/stored-key.js';
import { memoize } from '../../core/memoize.js';
import type { Budget, Claim } from '../claim.js';
import { isQuota, type QuotaClaim } from '../holds/quota-claim.js';
import type { Call, Driver } from './driver.js';

/** About 10 MB. `LastHeard` holds most of the same strings. */
const MAX_NAMES = 50_000;

/**
 * A full cache takes nothing more, since to keep a name that is not asked for again costs more than
 * to work it out. After this many misses it starts afresh, and so follows the traffic.
 */
const MISSES_PER_FILL = 10 * MAX_NAMES;

const BUDGET_HASH_LENGTH = 11;

const hashOfBudget = (id: string): string => digest(id).slice(0, BUDGET_HASH_LENGTH);
const hashOfBook = memoize(hashOfBudget);

/** @param name That of the claim's tally, beside which its book lies. Part of the stored formats. */
export function bookNameOf({ budget }: QuotaClaim, name: string): string {
  return name.slice(0, -BUDGET_HASH_LENGTH) + hashOfBook(budget.bookId as string);
}

/** Part of the stored formats. */
export function ticketNameOf(bookName: string, id: string): string {
  return `${bookName}:${digest(id).slice(0, 22)}`;
}

/** Adds the names of all the tallies, books and tickets that a call is about. */
export function addNamesOf({ claims, names }: Call, all: Set<string>): void {
  for (let index = 0; index < claims.length; index++) {
    const claim = claims[index];
    all.add(names[index]);
    if (!isQuota(claim)) continue;
    const bookName = bookNameOf(claim, names[index]);
    all.add(bookName);
    if (claim.ticket) all.add(ticketNameOf(bookName, claim.ticket.id));
  }
}

interface BudgetNames {
  hash: string;
  byKey: Map<string, string>;
}

/**
 * Names keys on a shared store: 132 bits of the hash of the caller's key, then 66 of the budget's.
 * The caller comes first so that all of one caller's limits share a Cluster slot. Part of the
 * stored formats.
 */
export class KeyNames {
  private budgets = new WeakMap<Budget, BudgetNames>();
  private misses = 0;
  /** The claims of a call mostly have one caller. */
  private lastKey: string | undefined;
  private lastHash = '';

  constructor(private readonly driver: Pick<Driver, 'fullName'>) {}

  readonly nameOf = ({ budget, key }: Claim): string => {
    const { hash, byKey } = this.namesOf(budget);
    let name = byKey.get(key);
    if (name !== undefined) return name;
    name = this.driver.fullName(`${this.hashOf(key)}:${hash}`);
    if (++this.misses === MISSES_PER_FILL) [this.budgets, this.misses] = [new WeakMap(), 0];
    if (this.misses <= MAX_NAMES && key.length <= LONGEST_KEPT_WHOLE) {
      byKey.set(ownCopy(key), name);
    }
    return name;
  };

  /** A name that lies in the same partition as all of a caller's keys. */
  anyNameOf(key: string): string {
    return this.driver.fullName(`${this.hashOf(key)}:`);
  }

  private namesOf(budget: Budget): BudgetNames {
    let names = this.budgets.get(budget);
    if (!names) {
      this.budgets.set(budget, (names = { hash: hashOfBudget(budget.id), byKey: new Map() }));
    }
    return names;
  }

  private hashOf(key: string): string {
    if (key !== this.lastKey) [this.lastKey, this.lastHash] = [key, digest(key).slice(0, 22)];
    return this.lastHash;
  }
}
