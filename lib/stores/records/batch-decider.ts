import type { Accounts } from '../account.js';
import type { Claim } from '../claim.js';
import type { QuotaClaim } from '../holds/quota-claim.js';
import { perform } from '../ledger.js';
import type { Call } from '../shared/driver.js';
import { addNamesOf, bookNameOf, ticketNameOf } from '../shared/key-name.js';
import type { RecordWrite } from './backend.js';
import type { PageHints } from './page-hints.js';
import { RecordAccount } from './record-account.js';
import { BookRecord, TicketRecord } from './record-holds.js';
import { likelyPages, pageKey, PageUnavailable, type Reading } from './record-pages.js';

/** Decides one batch with the TypeScript algorithms, as often as its records are read anew. */
export class BatchDecider {
  /** The tallies, books and tickets that the batch is about. */
  readonly names = new Set<string>();
  /** The records to read. It grows when a log turns out to need another page. */
  readonly keys: Set<string>;

  /** By name, the entries of a log that the batch corrects. */
  private readonly marks = new Map<string, number[]>();
  /** The time at which it was last decided. */
  private now = 0;
  private accounts = new Map<string, RecordAccount>();
  private books = new Map<string, BookRecord>();
  private tickets = new Map<string, TicketRecord>();
  private readonly unreadable = new Map<string, Error>();

  /**
   * @param givenTime Absent for the server's clock.
   * @param locks See `Database.locks`.
   */
  constructor(
    private readonly calls: readonly Call[],
    private readonly givenTime: number | undefined,
    private readonly hints: PageHints,
    private readonly locks: boolean,
  ) {
    for (const call of calls) {
      addNamesOf(call, this.names);
      call.names.forEach((name, index) => {
        const mark = call.claims[index].corrects?.mark;
        if (mark === undefined) return;
        if (!this.marks.get(name)?.push(mark)) this.marks.set(name, [mark]);
      });
    }
    this.keys = new Set(this.names);
  }

  /** Adds the pages that earlier batches suggest. */
  followHints(): void {
    for (const name of this.names) {
      this.want(name, this.hints.pagesOf(name, this.marks.get(name) ?? [], this.givenTime));
    }
  }

  /** Passes on what later batches can learn from this one, once it is written. */
  leaveHints(): void {
    for (const [name, account] of this.accounts) this.hints.note(name, account, this.now);
  }

  /** Answers the calls. Returns undefined if more of `keys` must be read first. */
  decide(records: ReadonlyMap<string, string>, serverTime: number): RecordWrite[] | undefined {
    const reading = new Map<string, string | undefined>();
    for (const key of this.keys) reading.set(key, records.get(key));
    this.now = this.givenTime ?? serverTime;
    this.unreadable.clear();
    for (const call of this.calls) call.fault = undefined;
    while (!this.performAll(reading, serverTime));
    if (this.keys.size > reading.size) return undefined;

    const writes: RecordWrite[] = [];
    const toServerTime = serverTime - this.now;
    for (const account of this.accounts.values()) account.addWritesTo(writes, toServerTime);
    for (const book of this.books.values()) book.addWriteTo(writes, this.now, serverTime);
    for (const ticket of this.tickets.values()) ticket.addWriteTo(writes, this.now, serverTime);
    return writes;
  }

  /** Returns false if a call failed halfway. Starting again without it leaves no trace of it. */
  private performAll(reading: Reading, serverTime: number): boolean {
    this.accounts = new Map();
    this.books = new Map();
    this.tickets = new Map();
    for (const call of this.calls) {
      if (call.fault) continue;
      const opened = call.names.map((_, index) => this.open(call, index, reading, serverTime));
      if (call.fault) continue;
      const accounts = this.accountsOf(call, opened as RecordAccount[], reading);
      try {
        perform(accounts, call.operation, call.claims, this.now);
      } catch (error) {
        if (!(error instanceof PageUnavailable)) call.fault = error as Error;
        else if (error.cause) this.unreadable.set(error.name, error.cause);
        else {
          this.wantMore(call, error);
          continue;
        }
        return false;
      }
    }
    return true;
  }

  /** A book or a ticket that is unreadable throws, unless the call resets it. */
  private accountsOf(call: Call, opened: RecordAccount[], reading: Reading): Accounts {
    const open = (claim: Claim): RecordAccount => opened[call.claims.indexOf(claim)];
    const nameOf = (claim: QuotaClaim): string =>
      bookNameOf(claim, call.names[call.claims.indexOf(claim)]);
    const find = <Found extends BookRecord | TicketRecord>(
      known: Map<string, Found>,
      Kind: new (name: string) => Found,
      name: string,
    ): Found => {
      let record = known.get(name);
      if (record) return record;
      const data = reading.get(name);
      try {
        record = new Kind(name);
        if (data !== undefined) record.load(data);
      } catch (error) {
        if (call.operation !== 'reset') throw error;
        record = new Kind(name);
      }
      known.set(name, record);
      return record;
    };
    return {
      open,
      openBook: (claim) => {
        const record = find(this.books, BookRecord, nameOf(claim));
        if (!this.locks) record.guard(open(claim));
        return record.book;
      },
      openTicket: (claim, id) =>
        find(this.tickets, TicketRecord, ticketNameOf(nameOf(claim), id)).ticket,
    };
  }

  /** Sets the call's fault if the key is unreadable, unless the call resets it. */
  private open(
    call: Call,
    index: number,
    reading: Reading,
    serverTime: number,
  ): RecordAccount | undefined {
    const name = call.names[index];
    let account = this.accounts.get(name);
    if (account) return account;
    account = new RecordAccount(name, call.claims[index].budget, reading);
    const data = reading.get(name);
    if (this.unreadable.has(name)) {
      if (call.operation !== 'reset') return void (call.fault = this.unreadable.get(name));
      account.replaceUnreadable();
    } else if (data !== undefined) {
      try {
        account.load(data, this.givenTime === undefined ? serverTime : undefined);
      } catch (error) {
        this.unreadable.set(name, error as Error);
        return this.open(call, index, reading, serverTime);
      }
    }
    this.accounts.set(name, account);
    return account;
  }

  /** Asks for the page that was missed, and those that the call is likely to need next. */
  private wantMore({ names }: Call, missed: PageUnavailable): void {
    this.want(missed.name, [missed.id]);
    for (const name of names) {
      const { extent } = this.accounts.get(name) as RecordAccount;
      this.want(name, likelyPages(extent, this.marks.get(name) ?? []));
    }
  }

  private want(name: string, pageIds: readonly number[]): void {
    for (const id of pageIds) this.keys.add(pageKey(name, id));
  }
}
