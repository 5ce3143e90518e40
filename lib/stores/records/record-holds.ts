import { Book, HOLD_LEASE_MS, HOLD_LEASE_STEP_MS } from '../holds/book.js';
import { Ticket } from '../holds/ticket.js';
import type { RecordWrite } from './backend.js';
import type { RecordAccount } from './record-account.js';
import { checkRecord, fieldsOf, FORMAT } from './record-format.js';

/** Rounding leaves an indexed expiry unchanged on most writes, which makes them cheap. */
const EXPIRY_STEP_MS = 60_000;

function expiryAfter(serverTime: number): number {
  return (Math.floor(serverTime / EXPIRY_STEP_MS) + 1) * EXPIRY_STEP_MS;
}

/** A book for the length of a transaction: made from its record, and turned back into a write. */
export class BookRecord {
  readonly book = new Book(() => (this.isChanged = true), true);

  private isChanged = false;
  /** Makes each write differ from the last, even that of a book which is empty. */
  private version: number | undefined;
  private readonly guarded: RecordAccount[] = [];

  constructor(private readonly name: string) {}

  /** @throws UnreadableRecordError */
  load(data: string): void {
    const fields = fieldsOf(data);
    checkRecord(fields.length % 2 === 0);
    this.version = fields[1];
    for (let at = 2; at < fields.length; at += 2) {
      const until = Math.abs(fields[at]);
      checkRecord(fields[at + 1] > 0);
      this.book.sums.push({ until, amount: fields[at + 1], hasId: fields[at] < 0 });
    }
  }

  /**
   * Has it written whenever a tally is. A database without locks sees a conflict only in what two
   * writers both write, and would let a hold and a charge each take the last of a quota.
   */
  guard(account: RecordAccount): void {
    if (!this.guarded.includes(account)) this.guarded.push(account);
  }

  /** An empty one stays for as long as a lease, since a key that was busy will be again. */
  addWriteTo(writes: RecordWrite[], now: number, serverTime: number): void {
    if (!this.isChanged && !this.guarded.some(({ isChanged }) => isChanged)) return;
    const { book } = this;
    const fields = [FORMAT, (this.version ?? serverTime) + 1];
    for (const { until, amount, hasId } of book.sums) fields.push(hasId ? -until : until, amount);
    const lifeMs = Math.max(book.expiresAt - now, HOLD_LEASE_MS + HOLD_LEASE_STEP_MS);
    const expiresAt = expiryAfter(serverTime + lifeMs);
    writes.push({ key: this.name, data: JSON.stringify(fields), expiresAt });
  }
}

/** The same for a ticket. */
export class TicketRecord {
  readonly ticket = new Ticket(() => (this.isChanged = true));

  private isChanged = false;

  constructor(private readonly name: string) {}

  /** @throws UnreadableRecordError */
  load(data: string): void {
    const fields = fieldsOf(data);
    const [, state, time, expiresAt, amount] = fields;
    checkRecord(fields.length % 2 === 1 && amount >= 0);
    Object.assign(this.ticket, { isSettled: state === 1, time, expiresAt, amount });
  }

  addWriteTo(writes: RecordWrite[], now: number, serverTime: number): void {
    if (!this.isChanged) return;
    const { isSettled, time, expiresAt, amount } = this.ticket;
    const data = JSON.stringify([FORMAT, Number(isSettled), time, expiresAt, amount]);
    writes.push({
      key: this.name,
      data: expiresAt > 0 ? data : null,
      expiresAt: expiryAfter(serverTime + Math.max(expiresAt - now, 0)),
    });
  }
}
