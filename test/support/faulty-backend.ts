import type { DecideWrites, RecordBackend } from 'nestjs-token-limiter';

/** A database in memory that a test can break. It needs no socket and sets no timer. */
export class FaultyBackend implements RecordBackend {
  /**
   * - `'down'`: every request fails before it is read.
   * - `'losing'`: the next request takes effect and its reply is lost. Then it is down.
   * - `'silent'`: requests are neither read nor answered.
   */
  state: 'up' | 'down' | 'losing' | 'silent' = 'up';
  records = new Map<string, string>();

  /** @param travel Stands for the way to the database, and for the way back. */
  constructor(public travel: () => unknown = () => {}) {}

  async update(keys: readonly string[], decide: DecideWrites) {
    await this.travel();
    if (this.state === 'down') throw new Error('connect ECONNREFUSED');
    if (this.state === 'silent') await new Promise(() => {});
    const found = keys.filter((key) => this.records.has(key));
    const writes = decide(new Map(found.map((key) => [key, this.records.get(key)!])), Date.now());
    for (const { key, data } of writes) {
      if (data === null) this.records.delete(key);
      else this.records.set(key, data);
    }
    if (this.state === 'losing' && keys.length > 0) {
      this.state = 'down';
      throw new Error('read ECONNRESET');
    }
    await this.travel();
    return true;
  }

  async deleteExpired() {
    return 0;
  }
}
