import { ModelQuota } from './model-quota.js';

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
   * - `'quota'`: it is only a part of what the call owes. The quota keeps its own account.
   * - `'unanswered'`: the store charged it and the reply was lost. No refund reaches it.
   */
  kind: 'stored' | 'local' | 'followed' | 'quota' | 'unanswered';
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
  /** The corrections whose reply was lost, until the store is back to say that it has them. */
  inDoubt = 0;
  /** Present for a quota, in the place of `stored`, `waiting` and `believed`. */
  readonly quota: ModelQuota | undefined;

  constructor(readonly spec: LimitSpec) {
    this.quota = spec.alertAt && new ModelQuota();
  }
}

export class ModelStore {
  state: 'up' | 'losing' | 'down' = 'up';
  outages = 0;
  readonly accounts: Account[];
  /** Whether the operation whose reply is lost has a quota in it. */
  private isTraceable = false;

  /** @param catchUpQuota Brings the quota to what each call owes by now. */
  constructor(
    limits: LimitSpec[],
    private readonly catchUpQuota: () => void,
  ) {
    this.accounts = limits.map((spec) => new Account(spec));
  }

  goDown(state: 'losing' | 'down') {
    if (this.state === 'up') {
      this.outages++;
      for (const account of this.accounts) account.believed = account.stored;
    }
    this.endOperation();
    this.state = state;
  }

  comeBack() {
    this.state = 'up';
    for (const account of this.accounts) {
      account.inDoubt = 0;
      for (const share of account.quota?.shares ?? []) share.isWaiting = false;
    }
    this.catchUp();
  }

  /** A store that is up gets what waits for it, as soon as the app has nothing else to do. */
  catchUp() {
    if (this.state === 'up') for (const account of this.accounts) account.waiting = 0;
  }

  /** Charges all of the amounts or none. Gives the pieces, or the status of the refusal. */
  decide(amounts: [Account, number][]): Piece[] | 429 | 503 {
    if (amounts.length === 0) return [];
    this.catchUpQuota();
    const inUse = ({ quota, stored, believed }: Account) =>
      quota ? quota.use + quota.held : this.state === 'up' ? stored : believed;
    const fits = amounts.every(([account, cost]) => inUse(account) + cost <= account.spec.limit);
    const isDenied = this.state !== 'up' && amounts.some(([{ spec }]) => spec.denies);
    let answer: Piece[] | 429 | 503 = isDenied ? 503 : 429;
    if (fits && !isDenied) answer = amounts.map(([account, cost]) => this.add(account, cost));
    // "A call that got a 503 may have been charged on a window."
    else if (fits && this.state === 'losing')
      for (const [account, cost] of amounts) account.stored += cost;
    this.endOperation();
    return answer;
  }

  /** Notes an operation on a quota, which changed its use by `cost`. */
  settleQuota(account: Account, cost: number) {
    if (this.state !== 'losing') return;
    account.inDoubt += cost;
    this.isTraceable = true;
  }

  overrun(account: Account, amount: number): Piece {
    if (this.state === 'losing' && !account.quota) account.inDoubt += amount;
    return this.add(account, amount);
  }

  refund(account: Account, piece: Piece, amount: number) {
    piece.amount -= amount;
    if (piece.kind === 'quota') return;
    if (piece.kind === 'stored' || piece.outage === this.outages) account.believed -= amount;
    if (piece.kind === 'local') return;
    const inTime = piece.kind === 'followed' ? Math.min(amount, account.waiting) : 0;
    const arrives = piece.kind === 'stored' ? amount : inTime;
    account.waiting -= inTime;
    account.stored -= arrives;
    account.lost -= amount - arrives;
    if (this.state === 'losing') account.inDoubt -= arrives;
  }

  /** The piece's call is final. "A request that got its slot locally holds it in its own process only." */
  follow(account: Account, piece: Piece) {
    if (piece.kind !== 'local' || account.spec.unit === 'slots') return;
    piece.kind = 'followed';
    account.stored += piece.amount;
    account.waiting += piece.amount;
  }

  /** Only one reply is lost. "A database can tell only for a batch that has a quota in it." */
  private endOperation() {
    if (this.state !== 'losing') return;
    for (const account of this.isTraceable ? [] : this.accounts) {
      account.lost += account.inDoubt;
      account.inDoubt = 0;
    }
    this.state = 'down';
    this.isTraceable = false;
  }

  private add(account: Account, amount: number): Piece {
    if (account.quota) return { amount, kind: 'quota', outage: this.outages };
    const kind = ({ up: 'stored', losing: 'unanswered', down: 'local' } as const)[this.state];
    if (kind !== 'local') account.stored += amount;
    account.believed += amount;
    return { amount, kind, outage: this.outages };
  }
}
