import type { Share } from './model-quota.js';
import type { Account, ModelStore, Piece } from './model-store.js';

/** What docs/token-budgets.md says that one reservation pays, event by event. */

export type Outcome = 'success' | 'failure' | 'unknown';

export interface Item {
  account: Account;
  pieces: Piece[];
  isGivenBack: boolean;
  /** Present once a quota has admitted it. */
  share?: Share;
}

export const takesCost = ({ account }: Item) => account.spec.unit === 'tokens';
export const sumOf = ({ pieces }: Item) => pieces.reduce((sum, { amount }) => sum + amount, 0);
const isSlot = ({ account }: Item) => account.spec.unit === 'slots';

export class Bill {
  items: Item[] = [];
  /** Its cost may still change in the ordinary way, so nobody has been told of it. */
  isOpen = true;
  /** "The first settle or cancel wins." */
  isClosed = false;
  /** "A cost that was settled by hand or metered stands, however the request ends." */
  stands = false;
  isTracked = false;
  isEstimate = true;
  /** Whether its request has ended, so that `count` has had its say. */
  hasOutcome = false;
  /** It was open for an hour, or until the app closed. */
  isOverdue = false;
  /** Every guard has passed, and its handler has not started. */
  awaitsHandler = false;
  /** What `charges$` has said of it so far. */
  told = 0;
  /** A meter names its units, so `charges$` has them even if no limit counts them. */
  metered = 0;
  /** Its items that have had a share in a quota, even if a `skip` has lifted them since. */
  private readonly onQuota: Item[] = [];

  constructor(
    private readonly store: ModelStore,
    readonly estimate: number,
    /** Under the guard a slot is held until the request ends. */
    private readonly isInCode: boolean,
  ) {}

  /** Admits it on more limits. Gives the status of a refusal. */
  admitOn(accounts: Account[]) {
    const items = accounts.map((account) => ({ account, pieces: [], isGivenBack: false }));
    const refusal = this.take(items, (item) => this.priceOf(item));
    if (!refusal) this.items.push(...items);
    return refusal;
  }

  extend(more: number) {
    return this.take(
      this.items.filter((item) => takesCost(item) && !item.isGivenBack),
      () => more,
    );
  }

  /** "If the handler starts after all, it takes both again, and is refused if they do not fit." */
  start() {
    const lacking = this.items.filter(
      (item) => item.isGivenBack || sumOf(item) < this.priceOf(item),
    );
    const refusal = this.take(lacking, (item) => this.priceOf(item) - sumOf(item));
    if (refusal) return refusal;
    for (const item of lacking) item.isGivenBack = false;
    this.awaitsHandler = this.hasOutcome = this.isOverdue = false;
    if (!this.isClosed) this.isOpen = this.isEstimate = true;
  }

  /** The bill of a further try. The request is still counted once, and holds one slot. */
  next() {
    const bill = new Bill(this.store, this.estimate, false);
    bill.isOpen = false;
    bill.awaitsHandler = true;
    bill.items = this.items.map((item) =>
      takesCost(item) ? { account: item.account, pieces: [], isGivenBack: true } : item,
    );
    this.items = this.items.filter(takesCost);
    return bill;
  }

  track() {
    this.isTracked = this.isOpen = true;
    this.stand();
  }

  settleByHand(cost: number) {
    if (this.isClosed) return;
    this.stand();
    this.settle(cost, true);
    if (this.isInCode) this.end('unknown');
  }

  /** A cost from a stream that was cut short earns no refund. */
  settle(cost: number, isComplete: boolean) {
    if (this.isClosed) return;
    this.isClosed = true;
    this.isOverdue = false;
    this.correct(cost, isComplete);
  }

  /** Takes a cost to be the true one. A settle by hand may still change it. */
  correct(cost: number, isComplete: boolean) {
    for (const item of this.items.filter(takesCost)) {
      if (!item.isGivenBack) this.setTo(item, isComplete ? cost : Math.max(cost, sumOf(item)));
    }
    this.isOpen = false;
    this.isEstimate = !isComplete;
  }

  /** "Gives everything back, request counts too." */
  cancel() {
    if (this.isClosed) return;
    this.isClosed = true;
    this.isOpen = false;
    this.giveBack((item) => !isSlot(item));
    if (this.isInCode) this.end('unknown');
  }

  /** "If a late limit refuses a request, its early charges are refunded." */
  refuse() {
    this.cancel();
    this.end('unknown');
  }

  /** "Never starts: nothing but the request itself." A failed attempt counts all the same. */
  keep() {
    if (this.isClosed) return;
    this.isOpen = false;
    if (this.awaitsHandler)
      this.giveBack((item) => takesCost(item) && item.account.spec.count !== 'failures');
  }

  expire() {
    this.isOverdue = true;
    this.keep();
  }

  /** "A request is charged before it runs, and refunded if it ends the other way." */
  end(outcome: Outcome) {
    this.hasOutcome = true;
    const refunded = { success: 'failures', failure: 'successes', unknown: '' }[outcome];
    this.giveBack(
      (item) =>
        isSlot(item) || (item.account.spec.count === refunded && !(this.stands && takesCost(item))),
    );
  }

  isFinal(item: Item) {
    const needsOutcome = item.account.spec.count !== 'all' && !(this.stands && takesCost(item));
    return !this.isOpen && (!needsOutcome || this.hasOutcome || this.isOverdue);
  }

  /** What was decided in an outage goes to the store once it is final. */
  deliver() {
    for (const { account, pieces } of this.items.filter((item) => this.isFinal(item)))
      for (const piece of pieces) this.store.follow(account, piece);
  }

  /** Whether its quota has all that it owes. "An event is emitted once its quotas have taken the cost." */
  get isTaken() {
    return this.onQuota.every(({ share }) => !share!.isWaiting);
  }

  catchUpQuota() {
    for (const item of this.onQuota) {
      const { account, share } = item as Required<Item>;
      if (share.isWaiting) continue;
      const { onHold } = share;
      const isFinal = this.isFinal(item) || !this.items.includes(item);
      const cost = account.quota!.bring(share, sumOf(item), isFinal);
      if (cost !== 0 || onHold !== share.onHold) this.store.settleQuota(account, cost);
      share.isWaiting = cost !== 0 && this.store.state !== 'up';
    }
  }

  private stand() {
    this.stands = true;
    for (const item of this.items.filter(takesCost)) item.isGivenBack = false;
  }

  private priceOf(item: Item) {
    return takesCost(item) ? this.estimate : 1;
  }

  private take(items: Item[], amountFor: (item: Item) => number) {
    const answer = this.store.decide(items.map((item) => [item.account, amountFor(item)]));
    if (typeof answer === 'number') return answer;
    items.forEach((item, index) => {
      item.pieces.push(answer[index]);
      const { quota } = item.account;
      if (quota && !item.share) this.onQuota.push(item);
      if (quota) (item.share ??= quota.newShare()).onHold += answer[index].amount;
    });
  }

  giveBack(isChosen: (item: Item) => boolean) {
    for (const item of this.items.filter(isChosen)) {
      item.isGivenBack = true;
      this.setTo(item, 0);
    }
  }

  /** "A refund goes back to the charge that it corrects. An overrun is charged when you settle." */
  private setTo(item: Item, total: number) {
    const { store } = this;
    if (total > sumOf(item)) item.pieces.push(store.overrun(item.account, total - sumOf(item)));
    for (const piece of item.pieces.toReversed()) {
      const amount = Math.min(piece.amount, sumOf(item) - total);
      if (amount > 0) store.refund(item.account, piece, amount);
    }
  }
}
