/** Items on a page. Part of the stored formats. */
export const PAGE_ITEMS = 32;

/** Items as `time, amount, time, amount, ...`. */
export type Page = number[];

/** Where a log keeps every page but its last. `set` is called after each change to a page. */
export interface Pages {
  get(id: number): Page | undefined;
  set(id: number, page: Page): unknown;
  delete(id: number): unknown;
  clear(): void;
}

/** Where a search stopped. */
export interface Stop {
  index: number;
  /** The time of the entry at `index`. */
  time: number;
  /** The sum of the entries before it. */
  passed: number;
}

/** Pages of entries count up from 1. Pages of summaries are negative. */
export function pageId(level: number, page: number): number {
  return level === 0 ? page + 1 : -(page * 8 + level);
}

const isTimeOrZero = (value: number, at: number): boolean => at % 2 === 0 || value === 0;

/** Made of fractions first, so that V8 holds it as doubles like every other page. */
const BLANK: Page = Array.from({ length: PAGE_ITEMS * 2 }, () => 0.5).fill(0);

const blankPage = (items: number = PAGE_ITEMS): Page => BLANK.slice(0, items * 2);

/**
 * Charges in order of time, as a tree of sums, so that expiring any number of them, finding the
 * one that frees an amount, and correcting one all take logarithmic time and touch few pages.
 *
 * Level 0 holds the entries. Item `n` of level `k` gives the last time and the sum of the entries
 * from `n * 32^k` up to `(n + 1) * 32^k`. It is written once an entry follows that block, and only
 * read while the whole block is live, so expiry never has to update it.
 */
export class ChargeLog {
  /** The index of the oldest live entry. Indexes keep growing until the log is cleared. */
  head = 0;
  length = 0;
  /** The page of the last entry. Items past that entry mean nothing. */
  tail: Page = blankPage(1);
  pages: Pages | undefined;

  get lastAmount(): number {
    return this.tail[((this.length - 1) % PAGE_ITEMS) * 2 + 1];
  }

  clear(): void {
    if (this.length > PAGE_ITEMS) this.pages?.clear();
    this.head = 0;
    this.length = 0;
  }

  /** Entries of one millisecond share an item, and one refunded to nothing is used again. */
  append(time: number, amount: number): void {
    const { length } = this;
    if (length > 0) {
      const last = ((length - 1) % PAGE_ITEMS) * 2;
      if (this.tail[last] === time || this.tail[last + 1] === 0) {
        this.tail[last] = time;
        this.tail[last + 1] += amount;
        return;
      }
    }
    this.startEntry(time, amount);
  }

  /** Adds an entry that shares its item with no earlier one. */
  startEntry(time: number, amount: number): void {
    const { length } = this;
    if (length > 0 && length % PAGE_ITEMS === 0) this.sealTail();
    const at = (length % PAGE_ITEMS) * 2;
    if (at === this.tail.length) this.growTail();
    this.tail[at] = time;
    this.tail[at + 1] = amount;
    this.length = length + 1;
  }

  /** Takes up to `amount` off a live entry, and returns how much that was. */
  reduce(index: number, amount: number): number {
    let taken = amount;
    for (let level = 0, span = 1; ; level++, span *= PAGE_ITEMS) {
      const item = Math.floor(index / span);
      if (level > 0 && (item * span < this.head || item >= this.itemsAt(span))) return taken;
      const number = Math.floor(item / PAGE_ITEMS);
      const page = this.page(level, number);
      const at = (item % PAGE_ITEMS) * 2 + 1;
      taken = Math.min(taken, page[at]);
      page[at] -= taken;
      if (page === this.tail) return taken;
      // Refunded entries would otherwise pile up behind one that stays, such as a long-held slot.
      if (page[at] === 0 && page.every(isTimeOrZero)) this.pages?.delete(pageId(level, number));
      else this.pages?.set(pageId(level, number), page);
    }
  }

  /**
   * Passes over entries from the head while they are empty, or no later than `cutoff`, or keep
   * the running sum below `sum`. Stops at `length` if all of them do.
   */
  seek(cutoff: number, sum: number): Stop {
    let index = this.head;
    let passed = 0;
    let level = 0;
    let span = 1;
    let mayClimb = true;
    while (index < this.length) {
      const item = index / span;
      if (mayClimb && item % PAGE_ITEMS === 0 && index + span * PAGE_ITEMS < this.length) {
        level++;
        span *= PAGE_ITEMS;
        continue;
      }
      const first = item % PAGE_ITEMS;
      const end = Math.min(PAGE_ITEMS, first + this.itemsAt(span) - item);
      let slot = first;
      if (first < end) {
        const page = this.page(level, Math.floor(item / PAGE_ITEMS));
        for (; slot < end; slot++) {
          const amount = page[slot * 2 + 1];
          if (amount > 0 && page[slot * 2] > cutoff && passed + amount >= sum) break;
          passed += amount;
        }
        index += (slot - first) * span;
        if (slot < end && level === 0) return { index, time: page[slot * 2], passed };
      }
      if (slot < PAGE_ITEMS && level > 0) {
        level--;
        span /= PAGE_ITEMS;
        mayClimb = false;
      }
    }
    return { index: this.length, time: this.tail[((this.length - 1) % PAGE_ITEMS) * 2], passed };
  }

  /** Forgets the entries before `index`, which is below `length`. */
  dropBefore(index: number): void {
    for (let level = 0, size = PAGE_ITEMS; ; level++, size *= PAGE_ITEMS) {
      const first = Math.floor(this.head / size);
      const kept = Math.floor(index / size);
      if (first === kept) break;
      for (let number = first; number < kept; number++) this.pages?.delete(pageId(level, number));
    }
    this.head = index;
  }

  /** How many items the level has whose blocks hold `span` entries each. */
  private itemsAt(span: number): number {
    return span === 1 ? this.length : Math.floor((this.length - 1) / span);
  }

  /** An absent page is empty. If a store lost it, the key stays charged until it goes idle. */
  private page(level: number, number: number): Page {
    if (level === 0 && number === Math.floor((this.length - 1) / PAGE_ITEMS)) return this.tail;
    return this.pages?.get(pageId(level, number)) ?? blankPage();
  }

  /** Left to itself an array grows by 16 items at least, and most logs are shorter than that. */
  private growTail(): void {
    const { tail } = this;
    this.tail = blankPage(tail.length);
    for (let at = 0; at < tail.length; at++) this.tail[at] = tail[at];
  }

  /** Files the full last page, and sums up each live block that ends with it. */
  private sealTail(): void {
    const { length, head } = this;
    const pages = (this.pages ??= new Map<number, Page>());
    let below = this.tail;
    pages.set(pageId(0, length / PAGE_ITEMS - 1), below);
    for (
      let level = 1, span = PAGE_ITEMS;
      length % span === 0 && length - span >= head;
      level++, span *= PAGE_ITEMS
    ) {
      const item = length / span - 1;
      const slot = item % PAGE_ITEMS;
      const number = Math.floor(item / PAGE_ITEMS);
      const followsLiveItem = slot > 0 && (item - 1) * span >= head;
      const page = followsLiveItem ? this.page(level, number) : blankPage();
      page[slot * 2] = below[PAGE_ITEMS * 2 - 2];
      page[slot * 2 + 1] = 0;
      for (let at = 1; at < PAGE_ITEMS * 2; at += 2) page[slot * 2 + 1] += below[at];
      pages.set(pageId(level, number), page);
      below = page;
    }
    this.tail = blankPage();
  }
}
