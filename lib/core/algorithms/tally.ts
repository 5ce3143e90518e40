/** Names one charge, so that a refund reaches that charge or nothing. */
export interface Receipt {
  /** Which life of the key was charged. A reset, or running empty, starts another. */
  epoch: number;
  /** Where the algorithm filed the charge. */
  mark: number;
  time: number;
  /** How much of the charge has not been refunded yet. */
  amount: number;
}

// A random start keeps apart the epochs of processes that share a store.
let lastEpoch = Math.floor(Math.random() * 2 ** 48);

/** The first of `count` epochs that nobody has used. */
export function takeEpochs(count: number): number {
  lastEpoch += count;
  return lastEpoch - count + 1;
}

/**
 * What one key has used of one budget. It knows neither clock nor storage: time is passed in.
 *
 * The fields describe the moment of the last write. Reading never changes them, so a refusal
 * leaves no trace, and a `now` before the last write counts as that moment.
 */
export abstract class Tally {
  time = 0;
  /** In whole tokens. An overrun can take it past the limit. */
  used = 0;
  /** The limit per window at the last charge. */
  limit = 0;
  /** 0 until a receipt is issued. */
  epoch = 0;
  /** How much of `used` belongs to requests whose outcome may still refund it. */
  pending = 0;
  blockedUntil = 0;

  constructor(readonly windowMs: number) {}

  /** When there is nothing left to remember. */
  get expiresAt(): number {
    return Math.max(this.used > 0 ? this.fallsTo(0) : 0, this.blockedUntil);
  }

  /** Whether it is as good as that of a key that was never seen. */
  get isBlank(): boolean {
    return this.used === 0 && this.blockedUntil === 0;
  }

  /** Whether {@link pack} would capture everything but `limit`. */
  get isPlain(): boolean {
    return this.epoch === 0 && this.blockedUntil === 0;
  }

  usedAt(now: number): number {
    return now <= this.time || this.used === 0 ? this.used : this.usedLater(now);
  }

  /** How much of its limit it has in use. It ranks keys for eviction. */
  shareAt(now: number): number {
    return this.usedAt(now) / Math.max(this.limit, 1);
  }

  /** Use only falls with time, so a key that had room at its last write need not be aged. */
  fits(now: number, limit: number, cost: number): boolean {
    return this.used + cost <= limit || this.usedAt(now) + cost <= limit;
  }

  /** How long from `now` until `cost` fits: 0 if it does, `Infinity` if it never will. */
  waitFor(now: number, limit: number, cost: number): number {
    if (cost > limit) return Infinity;
    return this.fits(now, limit, cost) ? 0 : this.fallsTo(limit - cost) - now;
  }

  /** Brings the fields up to `now`. Every write starts with this. */
  advance(now: number): void {
    if (now <= this.time) return;
    if (this.used > 0) {
      this.age(now);
      if (this.used === 0) this.empty();
    }
    this.time = now;
    if (this.blockedUntil <= now) this.blockedUntil = 0;
  }

  /** Adds a cost above 0, whether or not it fits. */
  charge(now: number, limit: number, cost: number): void {
    this.advance(now);
    this.record(limit, cost);
    this.used += cost;
    this.limit = limit;
  }

  /** The receipt for the charge of `amount` that was just made. */
  issue(amount: number): Receipt {
    this.epoch ||= takeEpochs(1);
    return { epoch: this.epoch, mark: this.markLastCharge(), time: this.time, amount };
  }

  /** Takes up to `amount` off a charge, and returns how much that freed. */
  refund(now: number, receipt: Receipt, amount: number): number {
    this.advance(now);
    const before = this.used;
    if (receipt.epoch !== this.epoch || amount === 0) return 0;
    this.giveBack(receipt, amount);
    if (this.used === 0) this.empty();
    return before - this.used;
  }

  /** Takes up to `amount` off what is in use, with no receipt, and returns how much that was. */
  credit(now: number, amount: number): number {
    this.advance(now);
    const taken = Math.min(amount, this.used);
    if (taken === this.used) this.empty();
    else if (taken > 0) this.forgive(taken);
    this.pending = Math.min(this.pending, this.used);
    return taken;
  }

  /** Becomes the tally of a key that was never seen. */
  reset(): void {
    this.time = 0;
    this.blockedUntil = 0;
    this.empty();
  }

  /** Writes a plain tally as a few numbers, from `at` on. */
  pack(cells: Float64Array, at: number): void {
    cells[at] = this.time;
    cells[at + 1] = this.used;
  }

  /** The reverse of {@link pack}, on a tally that is plain itself. */
  unpack(cells: Float64Array, at: number): void {
    this.time = cells[at];
    this.used = cells[at + 1];
  }

  protected empty(): void {
    this.used = 0;
    this.epoch = 0;
    this.pending = 0;
  }

  /** The first time at which `level` or less is in use, for a `level` below `used`. */
  abstract fallsTo(level: number): number;

  /**
   * Whether a charge made at `time` is too old to count at `now`.
   *
   * @param windows How many windows a bucket takes to refill.
   */
  abstract hasMovedPast(time: number, now: number, windows: number): boolean;

  /** What is in use at a time after the last write. */
  protected abstract usedLater(now: number): number;

  /** Lets go of what is no longer in use at a time after the last write. */
  protected abstract age(now: number): void;

  /** Notes a charge that `used` and `limit` do not reflect yet. */
  protected abstract record(limit: number, cost: number): void;

  protected abstract markLastCharge(): number;

  /** Lowers `used` by what can still be refunded of a charge from this epoch. */
  protected abstract giveBack(receipt: Receipt, amount: number): void;

  /** Lowers `used` by less than all of it, so that no receipt can give the same tokens back again. */
  protected abstract forgive(amount: number): void;
}
