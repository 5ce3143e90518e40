/** A hold with no id lasts this long unless it is renewed, and up to one step more. */
export const HOLD_LEASE_MS = 45_000;
export const HOLD_LEASE_STEP_MS = 15_000;

/** Once a book has this many sums of holds with ids, the ends of further ones are rounded up. */
export const EXACT_ENDS = 16;

/** The step of that rounding is a power of two, of which `holdFor` has this many or more. */
export const STEPS_PER_HOLD = 8;

/** An amount that is set aside on a quota, or the sum of several that end together. */
export interface Hold {
  /** When it lapses, by the store's clock. */
  until: number;
  amount: number;
  readonly hasId: boolean;
}

/**
 * The holds on one key of one quota. It keeps only a sum for each time at which some lapse, and
 * rounds those times, so it stays small however many holds there are.
 */
export class Book {
  sums: Hold[] = [];

  /**
   * @param save Is told of each change.
   * @param leases False in a process's own memory, where no hold can outlive its holder.
   */
  constructor(
    private readonly save: (book: Book, now: number) => void,
    private readonly leases: boolean,
  ) {}

  get expiresAt(): number {
    return this.sums.reduce((last, { until }) => Math.max(last, until), 0);
  }

  heldAt(now: number): number {
    let held = 0;
    for (const { until, amount } of this.sums) if (until > now) held += amount;
    return held;
  }

  /** The part of that which has no id, and so belongs to calls that are about to end. */
  leasedAt(now: number): number {
    let leased = 0;
    for (const { until, amount, hasId } of this.sums) if (until > now && !hasId) leased += amount;
    return leased;
  }

  /** @param holdForMs Present for a hold with an id. */
  take(now: number, amount: number, holdForMs?: number): Hold {
    const hasId = holdForMs !== undefined;
    const hold = { until: hasId ? this.endOf(now, holdForMs) : this.leaseEnd(now), amount, hasId };
    const sum = this.sumOf(hold);
    if (sum) sum.amount += amount;
    else this.sums.push({ ...hold });
    this.prune(now);
    return hold;
  }

  /** One that has lapsed is gone already. */
  release(now: number, hold: Hold): void {
    const sum = this.sumOf(hold);
    if (sum) sum.amount -= hold.amount;
    this.prune(now);
  }

  /** Drops what is released or has lapsed, and saves the rest. */
  prune(now: number): void {
    this.sums = this.sums.filter(({ until, amount }) => until > now && amount > 0);
    this.save(this, now);
  }

  private sumOf({ until, hasId }: Hold): Hold | undefined {
    return this.sums.find((sum) => sum.until === until && sum.hasId === hasId);
  }

  private leaseEnd(now: number): number {
    return this.leases ? roundUp(now + HOLD_LEASE_MS, HOLD_LEASE_STEP_MS) : Infinity;
  }

  private endOf(now: number, holdForMs: number): number {
    const ends = this.sums.filter(({ until, hasId }) => hasId && until > now).length;
    let step = 1;
    while (ends >= EXACT_ENDS && step * 2 * STEPS_PER_HOLD <= holdForMs) step *= 2;
    return roundUp(now + holdForMs, step);
  }
}

function roundUp(time: number, step: number): number {
  return time + ((step - (time % step)) % step);
}
