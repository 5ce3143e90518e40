/** What docs/outages.md says that a store holds, through outages and lost replies. */

export type Count = 'all' | 'failures' | 'successes';

export interface LimitSpec {
  name: string;
  unit: 'requests' | 'tokens' | 'slots';
  limit: number;
  count: Count;
  /** `onStoreError` is `'deny'`, and not `'local'`. */
  denies: boolean;
  /** Present for a quota. */
  alertAt?: number[];
}

/** One estimate, extension or overrun on one limit. */
export interface Piece {
  amount: number;
  /**
   * - `'stored'`: the store charged it, and takes refunds of it.
   * - `'local'`: it was decided in an outage, and follows when its call is final.
   * - `'followed'`: it has done so. A refund reaches it only while it waits to be sent.
   * - `'unanswered'`: the store charged it and the reply was lost. No refund reaches it.
   */
  kind: 'stored' | 'local' | 'followed' | 'unanswered';
  /** The number of the outage in which it was decided. */
  outage: number;
}

export class Account {
  /** What the store has, once all that an outage held back has arrived. */
  stored = 0;
  /** How much of that is still held back. */
  waiting = 0;
  /** What the process takes to be in use during an outage. */
  believed = 0;
  /** The sum of its `'correction-lost'` events. */
  lost = 0;

  constructor(readonly spec: LimitSpec) {}
}

export class ModelStore {
  state: 'up' | 'losing' | 'down' = 'up';
  outages = 0;
  readonly accounts: Account[];

  constructor(limits: LimitSpec[]) {
    this.accounts = limits.map((spec) => new Account(spec));
  }

  goDown(state: 'losing' | 'down') {
    if (this.state === 'up') {
      this.outages++;
      for (const account of this.accounts) account.believed = account.stored;
    }
    this.state = state;
  }

  comeBack() {
    this.state = 'up';
    this.catchUp();
  }

  /** A store that is up gets what waits for it, as soon as the app has nothing else to do. */
  catchUp() {
    if (this.state === 'up') for (const account of this.accounts) account.waiting = 0;
  }

  /** Charges all of the amounts or none. Gives the pieces, or the status of the refusal. */
  decide(amounts: [Account, number][]): Piece[] | 429 | 503 {
    if (amounts.length === 0) return [];
    const inUse = (account: Account) => (this.state === 'up' ? account.stored : account.believed);
    const fits = amounts.every(([account, cost]) => inUse(account) + cost <= account.spec.limit);
    const isDenied = this.state !== 'up' && amounts.some(([{ spec }]) => spec.denies);
    let answer: Piece[] | 429 | 503 = isDenied ? 503 : 429;
    if (fits && !isDenied) answer = amounts.map(([account, cost]) => this.add(account, cost));
    // "A call that got a 503 may have been charged."
    else if (fits && this.state === 'losing')
      for (const [account, cost] of amounts) account.stored += cost;
    this.endOperation();
    return answer;
  }

  overrun(account: Account, amount: number): Piece {
    if (this.state === 'losing') account.lost += amount;
    return this.add(account, amount);
  }

  refund(account: Account, piece: Piece, amount: number) {
    piece.amount -= amount;
    if (piece.kind === 'stored' || piece.outage === this.outages) account.believed -= amount;
    if (piece.kind === 'local') return;
    const inTime = piece.kind === 'followed' ? Math.min(amount, account.waiting) : 0;
    const arrives = piece.kind === 'stored' ? amount : inTime;
    account.waiting -= inTime;
    account.stored -= arrives;
    account.lost -= this.state === 'losing' ? amount : amount - arrives;
  }

  /** The piece's call is final. "A request that got its slot locally holds it in its own process only." */
  follow(account: Account, piece: Piece) {
    if (piece.kind !== 'local' || account.spec.unit === 'slots') return;
    piece.kind = 'followed';
    account.stored += piece.amount;
    account.waiting += piece.amount;
  }

  /** Only one reply is lost. */
  endOperation() {
    if (this.state === 'losing') this.state = 'down';
  }

  private add(account: Account, amount: number): Piece {
    const kind = ({ up: 'stored', losing: 'unanswered', down: 'local' } as const)[this.state];
    if (kind !== 'local') account.stored += amount;
    account.believed += amount;
    return { amount, kind, outage: this.outages };
  }
}
