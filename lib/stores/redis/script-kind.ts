/** The number in the last byte of every tally, book and ticket. */
export const FORMAT = 1;

/** How long a key outlives its use, for a given clock that stands still. */
export const EXPIRY_MARGIN_MS = 5000;

const FIELD_BYTES: Record<string, number> = { B: 1, H: 2, d: 8 };

/** Little-endian numbers with no padding, as Lua's `struct` reads them. Its fields are Lua names. */
export class Layout {
  readonly names: string;
  /** As a Lua string. */
  readonly format: string;
  readonly bytes: number;

  constructor(fields: Record<string, 'B' | 'H' | 'd'>) {
    const types = Object.values(fields);
    this.names = Object.keys(fields).join(', ');
    this.format = `'<${types.join('')}'`;
    this.bytes = types.reduce((sum, type) => sum + FIELD_BYTES[type], 0);
  }
}

export function doubles(...names: string[]): Record<string, 'd'> {
  return Object.fromEntries(names.map((name) => [name, 'd']));
}

/** How a stored tally ends: the fields of its kind, those of every kind, and the format's number. */
export function tallyLayout(...own: string[]): Layout {
  const common = ['time', 'used', 'limit', 'epoch', 'pending', 'blockedUntil', 'skew', 'expiresAt'];
  return new Layout({ ...doubles(...own, ...common), storedFormat: 'B' });
}

/**
 * What the script does with one kind of tally: pieces of Lua, named after the methods of `Tally`,
 * that work on the open key's variables. `script.ts` splices them into its one loop.
 */
export interface KindScript {
  /** A condition that holds for this kind. */
  is: string;
  fields: Layout;
  /** A condition that holds if the fields agree with the number of bytes, `kept`, before them. */
  isSound: string;
  /** Takes over those bytes. */
  open: string;
  /** Lets go of what is no longer in use at `now`. */
  age: string;
  /** Clears the kind's own fields once nothing is in use. */
  empty: string;
  /** An expression: the time at which `excess` less is in use. */
  fallsBy: string;
  /** An expression: the time at which nothing is in use. */
  freeAt: string;
  /** An expression: whether a charge at `chargeTime` is too old to count. */
  hasMovedPast: string;
  /** Notes a charge of `toSpend` that `used` does not reflect yet. */
  record: string;
  /** An expression: the mark for the receipt of the last charge. */
  mark: string;
  /** Refunds up to `cost` of the charge that the step's receipt names. */
  giveBack: string;
  /** Lowers `used` by `amount`, which is less than all of it. */
  forgive: string;
}
