import type { Algorithm } from 'nestjs-token-limiter';

export const ALGORITHMS: Algorithm[] = ['fixed-window', 'sliding-window', 'token-bucket'];

export interface ModelCharge {
  time: bigint;
  amount: bigint;
}

/**
 * The three algorithms by brute force and in exact integers. It keeps every charge and works each
 * answer out from all of them, so lowering a charge gives what would have been had it been lower.
 */
export class Model {
  charges: ModelCharge[] = [];
  private readonly limit: bigint;
  private readonly window: bigint;

  constructor(
    private readonly algorithm: Algorithm,
    limit: number,
    windowMs: number,
  ) {
    this.limit = BigInt(limit);
    this.window = BigInt(windowMs);
  }

  charge(now: number, amount: number): ModelCharge {
    const charge = { time: this.timeOf(now), amount: BigInt(amount) };
    if (amount > 0) this.charges.push(charge);
    return charge;
  }

  fits(now: number, cost: number): boolean {
    return this.used(now) + BigInt(cost) <= this.limit;
  }

  remaining(now: number): number {
    return Math.max(Number(this.limit - this.used(now)), 0);
  }

  /** In whole tokens, rounded up. */
  used(now: number): bigint {
    const { window } = this;
    const time = this.timeOf(now);
    if (this.algorithm === 'token-bucket') return (this.debt(time) + window - 1n) / window;
    const isLive = (charge: ModelCharge) =>
      this.algorithm === 'fixed-window'
        ? charge.time / window === time / window
        : charge.time > time - window;
    return this.charges.filter(isLive).reduce((sum, { amount }) => sum + amount, 0n);
  }

  /** In `window`ths of a token. */
  private debt(now: bigint): bigint {
    let debt = 0n;
    let last = 0n;
    for (const { time, amount } of [...this.charges, { time: now, amount: 0n }]) {
      const refill = (time - last) * this.limit;
      debt = (debt > refill ? debt - refill : 0n) + amount * this.window;
      last = time;
    }
    return debt;
  }

  private timeOf(now: number): bigint {
    const last = this.charges.at(-1)?.time ?? 0n;
    return BigInt(now) > last ? BigInt(now) : last;
  }
}

/** Whole numbers below a bound, the same on every run. */
export function seededRandom(seed: number) {
  let state = seed;
  return (bound: number) => (state = (state * 48_271) % 2_147_483_647) % bound;
}
