import type { Tally } from '../core/algorithms/tally.js';
import type { Claim } from './claim.js';
import type { Book } from './holds/book.js';
import type { QuotaClaim } from './holds/quota-claim.js';
import type { Ticket } from './holds/ticket.js';

/** A smaller step back of the server's clock only holds a key's time still until it has passed. */
export const STEP_TOLERANCE_MS = 1000;

/** Use stops adding up here, far above any finite limit, so that every sum stays exact. So do holds. */
export const MAX_USED = 4 * 10 ** 15;

/** One key, open for the length of an operation. */
export interface Account {
  readonly tally: Tally;
  /** How far the key's own time is ahead of the store's clock, after that clock stepped back. */
  readonly skewMs: number;
  save(): void;
}

/** Where the ledger finds what a claim is about. */
export interface Accounts {
  /** Closes any other key of the same budget. */
  open(claim: Claim): Account;
  openBook(claim: QuotaClaim): Book;
  openTicket(claim: QuotaClaim, id: string): Ticket;
}
