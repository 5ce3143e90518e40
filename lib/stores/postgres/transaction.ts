import { type Accounts, perform } from '../ledger.js';
import type { Call } from '../shared/driver.js';
import type { Claim, Verdict } from '../store.js';
import { RowAccount } from './row-account.js';
import { type KeyRows, PageNeeded } from './row-pages.js';
import type { Changes, PageRef, Row } from './statements.js';

/** A batch that can be written, or the pages that must be read before it can be decided. */
export type Progress =
  { verdicts: Verdict[][]; changes: Changes; longestLifeMs: number } | { missing: PageRef[] };

/** Decides one batch with the TypeScript algorithms, from the rows that have been read for it. */
export class Transaction {
  private readonly rows = new Map<string, KeyRows>();
  private serverTime = 0;

  constructor(
    private readonly calls: readonly Call[],
    private readonly givenTime: number | undefined,
  ) {}

  get hasPages(): boolean {
    return this.calls.some(({ claims }) =>
      claims.some(({ budget }) => budget.algorithm === 'sliding-window'),
    );
  }

  addRows(rows: Row[]): void {
    for (const { key, page, data } of rows) {
      if (key === '') this.serverTime = Number(data);
      else this.rowsOf(key).set(Number(page), data);
    }
  }

  /** Starts from the rows each time, so an attempt that lacked a page leaves no trace. */
  decide(): Progress {
    const { serverTime, givenTime } = this;
    const now = givenTime ?? serverTime;
    const accounts = new Map<string, RowAccount>();
    const verdicts: Verdict[][] = [];
    const missing: PageRef[] = [];
    for (const call of this.calls) {
      const opened = call.names.map((name, index) => {
        const steppable = givenTime === undefined ? serverTime : undefined;
        const account =
          accounts.get(name) ??
          new RowAccount(name, call.claims[index].budget, this.rowsOf(name), steppable);
        accounts.set(name, account);
        return account;
      });
      const byClaim: Accounts = { open: (claim: Claim) => opened[call.claims.indexOf(claim)] };
      try {
        verdicts.push(perform(byClaim, call.operation, call.claims, now));
      } catch (error) {
        if (!(error instanceof PageNeeded)) throw error;
        missing.push(...this.pagesToRead(call, opened, error));
      }
    }
    if (missing.length > 0) return { missing };

    const changes: Changes = { droppedKeys: [], droppedPages: [], rows: [] };
    for (const account of accounts.values()) account.addChangesTo(changes, serverTime - now);
    const lastExpiry = changes.rows.reduce((last, row) => Math.max(last, row[2] ?? 0), serverTime);
    return { verdicts, changes, longestLifeMs: lastExpiry - serverTime };
  }

  /** The page that was missed, and those that the call is likely to need next. */
  private pagesToRead({ names, claims }: Call, opened: RowAccount[], need: PageNeeded): PageRef[] {
    return names.flatMap((name, index) => {
      const rows = this.rowsOf(name);
      const { receipt } = claims[index];
      const likely = opened[index].pagesAbove(receipt ? [receipt.mark] : []);
      const ids = new Set(rows === need.rows ? [need.id, ...likely] : likely);
      return [...ids].filter((id) => !rows.has(id)).map((id): PageRef => [name, id]);
    });
  }

  private rowsOf(name: string): KeyRows {
    let rows = this.rows.get(name);
    if (!rows) this.rows.set(name, (rows = new Map()));
    return rows;
  }
}
