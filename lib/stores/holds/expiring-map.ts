/** A smaller map is not worth sweeping. */
const SWEPT_FROM = 1024;

/** More than the one that a write can add, so that sweeping keeps up. */
const SWEPT_PER_WRITE = 2;

/** Well within what V8 lets one `Map` hold. */
const MAX_SIZE = 8_000_000;

/** Books or tickets in memory. Each write frees a few that have expired, so it needs no timer. */
export class ExpiringMap<Value extends { readonly expiresAt: number }> {
  private readonly values = new Map<string, Value>();
  private sweep: Iterator<[string, Value], undefined> | undefined;
  /** A new iterator would walk past all the deleted keys again. This one is never run to its end. */
  private oldest: Iterator<string, undefined> | undefined;

  /** @param onEviction Is told when the map is full, and forgets its oldest value. */
  constructor(
    private readonly maxSize: number,
    private readonly onEviction: () => void,
  ) {}

  get isEmpty(): boolean {
    return this.values.size === 0;
  }

  get(key: string): Value | undefined {
    return this.values.get(key);
  }

  save(key: string, value: Value, now: number): void {
    const { values } = this;
    if (value.expiresAt > now) values.set(key, value);
    else values.delete(key);
    for (let step = 0; step < SWEPT_PER_WRITE; step++) {
      const entry = values.size >= SWEPT_FROM && (this.sweep ??= values.entries()).next().value;
      // An iterator that stands still keeps alive every table that the map has had since.
      if (!entry) this.sweep = this.oldest = undefined;
      else if (entry[1].expiresAt <= now) values.delete(entry[0]);
    }
    if (values.size <= Math.min(this.maxSize, MAX_SIZE)) return;
    values.delete((this.oldest ??= values.keys()).next().value as string);
    this.onEviction();
  }
}
