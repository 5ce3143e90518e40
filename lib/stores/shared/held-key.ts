import type { Claim } from '../claim.js';
import { endOfCharge, leftOfCharge } from './ageing.js';
import type { Correction } from './correction.js';

/** A sliding window's costs are merged into this many spans of it, which bounds a busy key. */
const SPANS_PER_WINDOW = 16;

/** Costs on a window that were decided locally at about one time, and that the server has not been told of. */
interface Debt {
  time: number;
  amount: number;
}

/** All that waits to be delivered to one key. */
export class HeldKey {
  debts: Debt[] = [];
  corrections: Correction[] = [];
  blockedUntil = 0;

  /** @param claim Stands for the key and its limit. */
  constructor(readonly claim: Claim) {}

  /** What its debts come to, leaving out all that is no longer in its window. */
  owedAt(now: number): number {
    let sum = 0;
    for (const debt of this.debts) sum += this.leftOf(debt, now);
    return Math.ceil(sum);
  }

  isEmptyAt(now: number): boolean {
    return this.corrections.length === 0 && this.blockedUntil <= now && this.owedAt(now) === 0;
  }

  /** Adds to its debts, or lowers them. Returns the part of a negative amount that found none. */
  owe(amount: number, time: number, now: number): number {
    const span = this.spanOf(time);
    let debt = this.debts.findLast((known) => this.spanOf(known.time) === span);
    if (amount < 0) {
      const taken = Math.min(-amount, Math.ceil(debt?.amount ?? 0));
      if (debt) debt.amount = Math.max(debt.amount - taken, 0);
      return amount + taken;
    }
    if (!debt) {
      debt = { time, amount: 0 };
      this.debts = [...this.debts.filter((known) => this.leftOf(known, now) > 0), debt];
    }
    const latest = Math.max(debt.time, time);
    debt.amount = this.leftOf(debt, latest) + this.leftOf({ time, amount }, latest);
    debt.time = latest;
    return 0;
  }

  private leftOf({ amount, time }: Debt, now: number): number {
    return leftOfCharge(this.claim, amount, time, now);
  }

  private spanOf(time: number): number {
    const { algorithm, windowMs } = this.claim.budget;
    if (algorithm !== 'sliding-window') return endOfCharge(this.claim, time);
    return Math.floor((time * SPANS_PER_WINDOW) / windowMs);
  }
}
