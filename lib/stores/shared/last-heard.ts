import { ALGORITHMS } from '../../core/algorithms/algorithm.js';
import type { Receipt, Tally } from '../../core/algorithms/tally.js';
import type { Account, Accounts } from '../account.js';
import type { Claim } from '../claim.js';
import { Book } from '../holds/book.js';
import { isQuota } from '../holds/quota-claim.js';
import { Ticket } from '../holds/ticket.js';
import { perform } from '../ledger.js';
import { storedWindowOf } from './driver.js';

const MAX_HEARD_KEYS = 50_000;

/** How many keys a full table forgets at once, which spreads the cost of ranking them. */
const KEYS_PER_TRIM = MAX_HEARD_KEYS / 4;

const RANKS = 256;

/** A local tally or book is changed in place. */
const save = (): void => {};

/** One key as this process carries it on in an outage. */
export class LocalAccount implements Account {
  readonly skewMs = 0;
  readonly save = save;
  private ownBook: Book | undefined = undefined;

  constructor(readonly tally: Tally) {}

  /** All its holds are in one sum, which never lapses. */
  get book(): Book {
    return (this.ownBook ??= new Book(save, false));
  }
}

/** Only the server knows of ids. */
export function localAccounts(open: (claim: Claim) => LocalAccount): Accounts {
  return { open, openBook: (claim) => open(claim).book, openTicket: () => new Ticket(save) };
}

/** A charge that the server refused. */
export interface Refusal {
  /** Copies of its claims, with the server's answer. */
  readonly claims: readonly Claim[];
  readonly heardAt: number;
  /** It is repeated until then. */
  readonly until: number;
  /** How many corrections this process had made when it asked. */
  readonly corrections: number;
}

/** What this process knows of one key: the server's last word, and its own decisions since. */
export class HeardKey {
  /** The latest refusal in which this key had the longest wait. */
  refusal: Refusal | undefined = undefined;
  /** Of the latest receipt from the server. A receipt of another epoch is void. */
  epoch = 0;
  /** Stands for all that was in use on the server, so that a refund can take from it. */
  heardCharge: Receipt | undefined = undefined;

  private limit = 0;
  private used = 0;
  /** The part of `used` that is a quota's holds. */
  private held = 0;
  /** The part of `used` that calls of this process may yet take back. */
  private pending = 0;
  private heardAt = 0;
  private inUseUntil = 0;
  private blockedUntil = 0;
  /** Made when the key is first decided locally, and dropped when the server speaks again. */
  private account: LocalAccount | undefined = undefined;

  /** @param correctedAt The number of the latest correction that may have touched it. */
  constructor(public correctedAt: number) {}

  hear(claim: Claim, now: number): void {
    const { used, budget, receipt } = claim;
    this.limit = claim.limit;
    this.used = used;
    this.held = isQuota(claim) ? claim.held : 0;
    this.heardAt = now;
    // The reset of a concurrency limit is only a hint. Its slots last as long as their leases.
    this.inUseUntil = now + (budget.holdsSlots ? storedWindowOf(budget) : claim.inUseMs);
    this.blockedUntil = now + claim.blockedMs;
    this.account = this.heardCharge = undefined;
    if (receipt) this.epoch = receipt.epoch;
    else if (used === 0) this.epoch = 0;
    const change = receipt ? claim.pending : claim.corrects ? -claim.pending : 0;
    this.pending = Math.min(Math.max(this.pending + change, 0), used);
  }

  /** The key as a tally that local decisions can carry on from. */
  open(claim: Claim, now: number): LocalAccount {
    this.limit = claim.limit;
    if (this.account) return this.account;
    const { algorithm, windowMs } = claim.budget;
    const tally = ALGORITHMS[algorithm].create(windowMs);
    const account = new LocalAccount(tally);
    if (this.held > 0) account.book.take(now, this.held);
    if (now < this.inUseUntil) {
      const charge = claim.another(this.used - this.held, claim.calendar ? 'final' : 'refundable');
      charge.pending = this.pending;
      // A sliding window's charges have no known ages, so they all leave with the newest.
      const time = algorithm === 'sliding-window' ? this.inUseUntil - windowMs : this.heardAt;
      // For a slot under a test's clock, that may lie before time 0.
      tally.time = Math.min(time, 0);
      perform(
        localAccounts(() => account),
        'settle',
        [charge],
        time,
      );
      this.heardCharge = charge.receipt;
    }
    if (this.blockedUntil > now) tally.blockedUntil = this.blockedUntil;
    return (this.account = account);
  }

  /**
   * How much it matters to remember the key: blocked keys most, then by the share in use. One use
   * of a limit of 1 counts as a half, so a flood on such a limit pushes out no key that spent more.
   */
  rank(now: number): number {
    const tally = this.account?.tally;
    if ((tally?.blockedUntil ?? this.blockedUntil) > now) return RANKS - 1;
    const used = tally ? tally.usedAt(now) : now < this.inUseUntil ? this.used : 0;
    return Math.ceil(Math.min(used / (this.limit + 1), 1) * (RANKS - 2));
  }
}

/** The keys that this process has heard of, by name. It is bounded, and keeps the most used. */
export class LastHeard {
  /** Counts the corrections that this process has made. */
  corrections = 0;
  /** The server's clock less ours, as of the latest receipt. */
  serverLeadMs = 0;

  private readonly keys = new Map<string, HeardKey>();

  find(name: string): HeardKey | undefined {
    return this.keys.get(name);
  }

  /** Call {@link trim} once the keys of an operation are up to date. */
  findOrAdd(name: string): HeardKey {
    let key = this.keys.get(name);
    if (!key) this.keys.set(name, (key = new HeardKey(this.corrections)));
    return key;
  }

  /** Takes note of the server's answer to a call. */
  hear(claims: readonly Claim[], names: readonly string[], now: number): void {
    for (let index = 0; index < claims.length; index++) {
      const claim = claims[index];
      const isNeeded = claim.rule.onStoreError === 'local' && claim.resetMs > 0;
      const key = isNeeded ? this.findOrAdd(names[index]) : this.find(names[index]);
      if (!key) continue;
      key.hear(claim, now);
      if (claim.receipt) this.serverLeadMs = claim.receipt.time - now;
      // What was admitted has made the wait of any other call longer.
      if (claim.amount > 0) key.refusal = undefined;
    }
    this.trim(now);
  }

  noteCorrection(names: readonly string[]): void {
    this.corrections++;
    for (const name of names) {
      const key = this.keys.get(name);
      if (key) key.correctedAt = this.corrections;
    }
  }

  /** Restores the bound. Among keys of one rank the oldest go first, so a new one can start to count. */
  trim(now: number): void {
    if (this.keys.size <= MAX_HEARD_KEYS) return;
    const ranks = new Uint8Array(this.keys.size);
    const counts = new Uint32Array(RANKS);
    let at = 0;
    for (const key of this.keys.values()) counts[(ranks[at++] = key.rank(now))]++;

    let cutoff = 0;
    let atCutoff = KEYS_PER_TRIM;
    while (counts[cutoff] < atCutoff) atCutoff -= counts[cutoff++];
    at = 0;
    for (const name of this.keys.keys()) {
      const rank = ranks[at++];
      if (rank < cutoff || (rank === cutoff && atCutoff-- > 0)) this.keys.delete(name);
    }
  }
}
