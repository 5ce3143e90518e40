import { type Receipt, Tally } from './tally.js';

/** One counter for the window `floor(time / windowMs)`. Each window is an epoch of its own. */
export class FixedWindow extends Tally {
  /** The end of the window that was last asked about, since dividing is slow. */
  private end = 0;

  fallsTo(): number {
    const { time, windowMs } = this;
    if (time >= this.end || time < this.end - windowMs) {
      this.end = (Math.floor(time / windowMs) + 1) * windowMs;
    }
    return this.end;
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
