import { type Receipt, Tally } from './tally.js';

/** One counter for the window `floor(time / windowMs)`. Each window is an epoch of its own. */
export class FixedWindow extends Tally {
  fallsTo(): number {
    return (Math.floor(this.time / this.windowMs) + 1) * this.windowMs;
  }

  protected usedLater(now: number): number {
    return now < this.fallsTo() ? this.used : 0;
  }

  protected age(now: number): void {
    this.used = this.usedLater(now);
  }

  protected record(): void {}

  protected markLastCharge(): number {
    return 0;
  }

  protected giveBack(_receipt: Receipt, amount: number): void {
    this.used -= Math.min(amount, this.used);
  }
}
