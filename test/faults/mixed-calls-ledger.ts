/** What the store may hold of one key: the true sum, widened by each thing that is in doubt. */
interface Entry {
  sum: number;
  mayLack: number;
  mayExceed: number;
}

/** The test's own account of what was spent. It knows nothing of the library. */
export class Ledger {
  private readonly entries = new Map<string, Entry>();

  /** Every key that was touched, with the least and the most that the store may hold of it. */
  get ranges() {
    return [...this.entries].map(([name, { sum, mayLack, mayExceed }]) => {
      const [policy, key] = name.split(' ');
      return { policy, key, sum, least: sum - mayLack, most: sum + mayExceed };
    });
  }

  spend(policy: string, key: string, cost: number) {
    this.entryOf(policy, key).sum += cost;
  }

  /** A charge was sent and never answered, so the store has all of it or none. */
  doubt(policy: string, key: string, cost: number, wasAdmitted: boolean) {
    this.entryOf(policy, key)[wasAdmitted ? 'mayLack' : 'mayExceed'] += cost;
  }

  /** An app has reported that a correction may not have arrived. */
  lose(policy: string, key: string, cost: number) {
    this.doubt(policy, key, Math.abs(cost), cost > 0);
  }

  private entryOf(policy: string, key: string) {
    const name = `${policy} ${key}`;
    let entry = this.entries.get(name);
    if (!entry) this.entries.set(name, (entry = { sum: 0, mayLack: 0, mayExceed: 0 }));
    return entry;
  }
}
