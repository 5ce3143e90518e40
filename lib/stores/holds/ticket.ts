import type { Hold } from './book.js';

/** How long the id of a settle, a `recordUsage` or a `refund` is remembered. */
export const ID_WINDOW_MS = 7 * 86_400_000;

/** What a quota knows of one id: that it is held, that it was settled, or nothing. */
export class Ticket {
  isSettled = false;
  /** When it was held or settled, by the store's clock. */
  time = 0;
  /** When its hold lapses, or its settle is forgotten. */
  expiresAt = 0;
  /** What it holds, or what it paid. */
  amount = 0;

  /** @param save Is told of each change. */
  constructor(private readonly save: (ticket: Ticket) => void) {}

  /** As its book has it. */
  get hold(): Hold {
    return { until: this.expiresAt, amount: this.amount, hasId: true };
  }

  stateAt(now: number): 'held' | 'settled' | undefined {
    if (now >= this.expiresAt) return undefined;
    return this.isSettled ? 'settled' : 'held';
  }

  markHeld(now: number, { until, amount }: Hold): void {
    this.set(false, now, until, amount);
  }

  markSettled(now: number, paid: number): void {
    this.set(true, now, now + ID_WINDOW_MS, paid);
  }

  forget(): void {
    this.set(false, 0, 0, 0);
  }

  private set(isSettled: boolean, time: number, expiresAt: number, amount: number): void {
    Object.assign(this, { isSettled, time, expiresAt, amount });
    this.save(this);
  }
}
