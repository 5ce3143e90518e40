import type { Tally } from '../algorithms/tally.js';

/** A tally of its own, or the offset of a packed one in its shard's cells. */
export type Stored = Tally | number;

const NONE = -1;

/**
 * Some of a table's keys. A plain tally is packed into one typed array, which takes a third of the
 * memory of an object and gives the garbage collector nothing to trace.
 */
export class Shard {
  readonly entries = new Map<string, Stored>();
  cells = new Float64Array(0);
  /** Cells from here on have never been used. */
  private end = 0;
  /** Freed slots form a list: the first cell of each holds the offset of the next. */
  private firstFree = NONE;
  private packedCount = 0;

  constructor(private readonly width: number) {}

  /** The offset of an unused slot. */
  allocate(): number {
    this.packedCount++;
    const free = this.firstFree;
    if (free !== NONE) {
      this.firstFree = this.cells[free];
      return free | 0;
    }
    if (this.end === this.cells.length) {
      // Growing by an eighth wastes little, and copying numbers is cheap.
      const grown = new Float64Array(this.end + this.width * (2 + (this.packedCount >> 3)));
      grown.set(this.cells);
      this.cells = grown;
    }
    this.end += this.width;
    return this.end - this.width;
  }

  /** Frees a slot that `entries` no longer refers to. Other slots may move. */
  release(offset: number): void {
    this.packedCount--;
    this.cells[offset] = this.firstFree;
    this.firstFree = offset;
    // Compacting walks all the entries, so it waits until the free slots outnumber them well.
    if (this.end > this.width * (64 + 4 * this.entries.size)) this.compact();
  }

  private compact(): void {
    const { cells, entries, width } = this;
    this.cells = new Float64Array(this.packedCount * width);
    this.end = 0;
    this.firstFree = NONE;
    for (const [key, offset] of entries) {
      if (typeof offset !== 'number') continue;
      for (let cell = 0; cell < width; cell++) this.cells[this.end + cell] = cells[offset + cell];
      entries.set(key, this.end);
      this.end += width;
    }
  }
}
