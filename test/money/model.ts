import { Bill, type Item, sumOf, takesCost } from './model-bill.js';
import { ModelRequest, type Job } from './model-request.js';
import { type LimitSpec, ModelStore, type Piece } from './model-store.js';

/**
 * The money rules, written from the manual and sharing no code with lib/. This file has what an
 * app's subscribers are told, as docs/operations.md and docs/quotas.md give it.
 */

export interface Setup {
  store: 'memory' | 'faulty';
  subscribes: boolean;
  /** Whether the module has a `skip` that reads the user. */
  hasSkip: boolean;
  /** Whether its limits are so high that the order of calls makes no difference. */
  isAmple: boolean;
  limits: LimitSpec[];
}

export const HOUR_MS = 3_600_000;

const isFromOutage = ({ kind, amount }: Piece) =>
  (kind === 'local' || kind === 'followed') && amount > 0;

export class Model {
  readonly store: ModelStore;
  readonly requests: ModelRequest[] = [];
  /** Those of `consume` and `reserve`. */
  readonly billsInCode: Bill[] = [];
  /** The bills whose reservation the app has in hand, in the order that it got them. */
  readonly reservations: Bill[] = [];
  /** What `charges$` has emitted. */
  readonly charges: { tokens: number; estimated: boolean }[] = [];
  /** The shares that must have been alerted, and those that may have been. */
  readonly alerts = { due: new Set<number>(), allowed: new Set<number>() };

  /** The bills that will expire, in the order that they do. */
  private readonly expiring = new Set<Bill>();
  private readonly lastFinal = new Map<Item, number>();

  constructor(readonly setup: Setup) {
    this.store = new ModelStore(setup.limits, () => this.catchUpQuota());
  }

  get quota() {
    return this.store.accounts.find(({ quota }) => quota)?.quota;
  }

  get bills() {
    return [...this.billsInCode, ...this.requests.flatMap(({ bills }) => bills)];
  }

  /** The most timers that calls may have: to see whether they start, and to expire. */
  get timers() {
    const graces = this.requests.reduce((sum, request) => sum + request.graces, 0);
    return graces + this.bills.filter((bill) => this.isAwaited(bill)).length;
  }

  arrive(job: Job) {
    this.requests.push(new ModelRequest(job, this.store));
  }

  /** Gives the status of a refusal. "`consume` is refused while all slots are taken, but takes none." */
  callInCode(method: 'consume' | 'reserve', cost: number) {
    const bill = new Bill(this.store, cost, true);
    const refusal = bill.admitOn(this.store.accounts);
    if (refusal) return refusal;
    this.billsInCode.push(bill);
    if (method === 'reserve') this.reservations.push(bill);
    else bill.settleByHand(cost);
  }

  /** "`limiter.settle` emits the charge again for a repeat", which a ledger counts once. */
  settleById(id: string, cost: number) {
    const isFirst = this.quota!.settleById(id, cost);
    if (isFirst && cost > 0) this.charges.push({ tokens: cost, estimated: false });
    return isFirst;
  }

  catchUpQuota() {
    for (const bill of this.bills) bill.catchUpQuota();
  }

  /** The app has closed, so nothing waits for the store any more. */
  giveUp() {
    for (let turn = 0; turn < 2; turn++) {
      this.catchUpQuota();
      for (const share of this.quota?.shares ?? []) share.isWaiting = false;
    }
  }

  pass(ms: number) {
    for (const request of this.requests) request.pass(ms);
    if (ms >= HOUR_MS) this.expire();
  }

  /** "A reservation that nobody settles is emitted as estimated after an hour, or when the app closes." */
  expire() {
    this.announce(false);
    for (const bill of this.expiring) {
      bill.expire();
      bill.deliver();
    }
  }

  /** Brings out all that has become final. @param isInOrder False if the store may be behind. */
  announce(isInOrder: boolean) {
    this.catchUpQuota();
    for (const bill of this.bills) {
      bill.deliver();
      if (this.isAwaited(bill)) this.expiring.add(bill);
      else this.expiring.delete(bill);
      const priced = bill.items.filter(takesCost);
      if (bill.isOpen || !bill.isTaken || !priced.every((item) => bill.isFinal(item))) continue;
      const total = priced.length > 0 ? Math.max(...priced.map(sumOf)) : bill.metered;
      if (total !== bill.told)
        this.charges.push({ tokens: total - bill.told, estimated: bill.isEstimate });
      bill.told = total;
    }
    this.store.catchUp();
    this.noteAlerts(isInOrder && this.store.outages === 0);
  }

  /** An estimate that nobody waits to hear of just stays. */
  private isAwaited(bill: Bill) {
    const open = bill.items.filter((item) => !bill.isFinal(item));
    const isHeard = ({ account: { spec }, pieces }: Item) =>
      spec.alertAt !== undefined || (spec.unit !== 'slots' && pieces.some(isFromOutage));
    return (bill.isOpen || open.length > 0) && (this.setup.subscribes || bill.items.some(isHeard));
  }

  /** "An alert comes when a charge becomes final and leaves the key at that share or above." */
  private noteAlerts(isExact: boolean) {
    const account = this.store.accounts.find(({ spec }) => spec.alertAt);
    let hasNews = false;
    for (const bill of this.bills) {
      for (const item of bill.items.filter((each) => each.account === account)) {
        const final = bill.isFinal(item) && !item.isGivenBack ? sumOf(item) : -1;
        hasNews ||= final >= 0 && this.lastFinal.get(item) !== final;
        this.lastFinal.set(item, final);
      }
    }
    for (const share of account?.spec.alertAt ?? []) {
      const threshold = share * account!.spec.limit;
      const { use, held } = account!.quota!;
      const isReached = use + (isExact ? 0 : held) >= threshold;
      if (isReached) this.alerts.allowed.add(share);
      if (isReached && isExact && hasNews) this.alerts.due.add(share);
    }
  }
}
