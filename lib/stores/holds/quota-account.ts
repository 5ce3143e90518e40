import type { Quota } from '../../core/algorithms/quota.js';
import { type Account, type Accounts, MAX_USED } from '../account.js';
import { SLOT_WAIT_MS } from '../claim.js';
import type { Book } from './book.js';
import type { QuotaClaim } from './quota-claim.js';
import type { Ticket } from './ticket.js';

/**
 * One key of a quota as one claim finds it: its use, its holds, and the ticket for the claim's id.
 * `redis/script-holds.ts` restates it.
 */
export class QuotaAccount implements Account {
  readonly tally: Quota;
  readonly skewMs: number;
  readonly book: Book;
  private readonly account: Account;
  private readonly ticket: Ticket | undefined;

  /** @param time By the store's clock, which holds go by. */
  constructor(
    accounts: Accounts,
    private readonly claim: QuotaClaim,
    readonly time: number,
  ) {
    const account = (this.account = accounts.open(claim));
    this.tally = account.tally as Quota;
    this.skewMs = account.skewMs;
    this.tally.follow(claim.calendar, account.skewMs);
    this.book = accounts.openBook(claim);
    this.ticket = claim.ticket && accounts.openTicket(claim, claim.ticket.id);
  }

  /** Whether the claim is about a period that has ended. */
  get isTooLate(): boolean {
    const { claim, tally, time, skewMs } = this;
    return tally.hasMovedPast((claim.adjustment?.chargedAt ?? Infinity) + skewMs, time + skewMs);
  }

  save(): void {
    this.account.save();
  }

  /** How long until the claim fits, but for a block. An id that is held fits, and a settled one never. */
  waitFor(): number {
    const { claim, book, time } = this;
    const state = this.ticket?.stateAt(time);
    if (state) claim.markRepeat();
    if (state === 'held') return 0;
    if (state === 'settled' || claim.cost > claim.limit) return Infinity;
    const excess = this.used + book.heldAt(time) + claim.cost - claim.limit;
    if (excess <= 0) return 0;
    return excess <= book.leasedAt(time) ? SLOT_WAIT_MS : this.renewsInMs;
  }

  /** Sets the claim's cost aside, whether or not it fits. */
  hold(): void {
    const { claim, book, ticket, time } = this;
    const amount = Math.min(claim.cost, MAX_USED - book.heldAt(time));
    if (amount === 0 || claim.isRepeat) return;
    const hold = book.take(time, amount, claim.ticket?.holdForMs);
    claim.amount = amount;
    if (ticket) ticket.markHeld(time, hold);
    else claim.hold = hold;
  }

  /** Releases what a settle ends. Returns false if its id was settled before, so that it costs nothing. */
  release(): boolean {
    const { claim, book, ticket, time } = this;
    for (const hold of claim.releases) book.release(time, hold);
    if (!ticket) return true;
    const state = ticket.stateAt(time);
    if (state === 'settled') {
      claim.markRepeat();
      claim.amount = ticket.amount;
      claim.time = ticket.time;
      return false;
    }
    if (state === 'held') book.release(time, ticket.hold);
    if (!claim.ticket?.cancels) ticket.markSettled(time, claim.cost);
    else if (state) ticket.forget();
    return true;
  }

  /** Writes into the claim how its key stands. */
  report(): void {
    const { claim, book, time } = this;
    claim.held = book.heldAt(time);
    claim.leased = book.leasedAt(time);
    claim.used = this.used + claim.held;
    claim.inUseMs = claim.used === 0 ? 0 : this.renewsInMs;
  }

  private get used(): number {
    return this.tally.usedAt(this.time + this.skewMs);
  }

  /** A count with nothing in use may be of any period. */
  private get renewsInMs(): number {
    const { claim, tally, time, skewMs } = this;
    return (this.used > 0 ? tally.fallsTo() - skewMs : claim.calendar.periodAt(time).end) - time;
  }
}
