/** What docs/holds.md says that one key of a quota has in use and on hold. No outage changes that. */

/** One call's part in the quota. */
export class Share {
  paid = 0;
  onHold = 0;
  /** Its latest cost waits for the store to come back, and any later one behind it. */
  isWaiting = false;
}

/** A hold that nobody renews: that of a process which has died, or one with an id. */
interface Lapsing {
  amount: number;
  until: number;
}

export class ModelQuota {
  readonly shares: Share[] = [];
  readonly strays = new Set<Lapsing>();
  /** By id: its hold, or what its first settle paid. */
  readonly tickets = new Map<string, Lapsing | number>();

  get use() {
    const settled = [...this.tickets.values()].filter((each) => typeof each === 'number');
    return sum([...this.shares.map(({ paid }) => paid), ...settled]);
  }

  get held() {
    return this.leased + sum(this.heldById.map(({ amount }) => amount));
  }

  /** The holds of calls that are under way. */
  get leased() {
    const strays = [...this.strays].map(({ amount }) => amount);
    return sum([...this.shares.map(({ onHold }) => onHold), ...strays]);
  }

  private get heldById() {
    return [...this.tickets.values()].filter((each) => typeof each !== 'number');
  }

  newShare() {
    this.shares.push(new Share());
    return this.shares.at(-1)!;
  }

  /** "A charge that may still be corrected is a hold. Only its final cost is use." Gives what it paid. */
  bring(share: Share, total: number, isFinal: boolean) {
    const change = isFinal ? total - share.paid : 0;
    share.paid += change;
    share.onHold = Math.max(total - share.paid, 0);
    return change;
  }

  /** "A hold is a lease of 45 s, which ends on a multiple of 15 s." */
  strand(amount: number, now: number) {
    this.strays.add({ amount, until: Math.ceil((now + 45_000) / 15_000) * 15_000 });
  }

  /** "It then lapses, and costs nothing." */
  lapse(now: number) {
    for (const stray of this.strays) if (stray.until <= now) this.strays.delete(stray);
    for (const [id, ticket] of this.tickets)
      if (typeof ticket !== 'number' && ticket.until <= now) this.tickets.delete(id);
  }

  /** Gives the code of a refusal. "To a refused call it counts as use, for the code and the wait." */
  refusalOf(cost: number, limit: number) {
    if (this.use + this.held + cost <= limit) return undefined;
    return this.use + this.held - this.leased + cost <= limit ? 'RATE_LIMITED' : 'QUOTA_EXHAUSTED';
  }

  /** Gives the code of a refusal, or `'settled'`. */
  reserveById(id: string, amount: number, until: number, limit: number) {
    const ticket = this.tickets.get(id);
    if (ticket !== undefined) return typeof ticket === 'number' ? 'settled' : undefined;
    const refusal = this.refusalOf(amount, limit);
    if (!refusal && amount > 0) this.tickets.set(id, { amount, until });
    return refusal;
  }

  /** "The first settle wins. A cost of 0 is a cancel, which is not remembered." */
  settleById(id: string, cost: number) {
    if (typeof this.tickets.get(id) === 'number') return false;
    if (cost === 0) this.tickets.delete(id);
    else this.tickets.set(id, cost);
    return true;
  }
}

const sum = (amounts: number[]) => amounts.reduce((total, amount) => total + amount, 0);
