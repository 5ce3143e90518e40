import { andThen, both, type MaybePromise } from '../core/maybe-promise.js';
import type { Cost } from '../policy/cost.js';
import { type Decision, decisionOf } from './decision.js';
import type { Holdings } from './holdings.js';

/**
 * An estimate that has been charged, to be corrected once the true cost is known. The first
 * `settle` or `cancel` wins. One that is never settled keeps its estimate.
 *
 * Get one from `LimiterService.reserve`, or in a handler from `@Reserved()`.
 */
export class Reservation {
  /** The decision that admitted the request. */
  readonly decision: Decision;

  readonly #holdings: Holdings;
  readonly #ownsSlots: boolean;
  #isClosed = false;
  /** The latest operation, if any had to wait for the store. The next one waits for it. */
  #latest: Promise<unknown> | undefined;

  /**
   * @param ownsSlots False under the guard, where a slot is held until the request ends.
   * @internal
   */
  constructor(holdings: Holdings, decision: Decision, ownsSlots: boolean) {
    this.decision = decision;
    this.#holdings = holdings;
    this.#ownsSlots = ownsSlots;
  }

  /**
   * Corrects the charge to the total that was used, extensions included. What was not used goes
   * back to the charge that it came from. An overrun is charged now, even past the limit.
   * It works after the response has closed, and does not reject when the store is down.
   */
  async settle(actual: Cost): Promise<void> {
    const closing = this.close(actual, true);
    if (closing instanceof Promise) await closing;
  }

  /** Gives everything back, request counts too. */
  async cancel(): Promise<void> {
    if (this.#isClosed) return;
    this.#isClosed = true;
    await this.#inTurn(() =>
      this.#holdings.giveBack((rule) => this.#ownsSlots || !rule.budget.holdsSlots),
    );
  }

  /**
   * Charges more now, if it fits. If the decision is not `allowed`, nothing more was charged: cut
   * the stream off there, and settle.
   *
   * @throws If the reservation has been settled or cancelled.
   */
  async extend(more: Cost): Promise<Decision> {
    if (this.#isClosed) throw new Error('A settled or cancelled reservation cannot be extended');
    const shares = this.#holdings.sharesOf(more, 'The cost given to extend()');
    return andThen(
      this.#inTurn(() => this.#holdings.extend(shares)),
      decisionOf,
    );
  }

  /**
   * Settles. With `mayRefund` false, at no less than what has been charged.
   *
   * @internal
   */
  close(actual: unknown, mayRefund: boolean): MaybePromise<unknown> {
    if (this.#isClosed) return undefined;
    const holdings = this.#holdings;
    const shares = holdings.sharesOf(actual, 'The actual cost');
    this.#isClosed = true;
    return this.#inTurn(() =>
      both(holdings.settle(shares, mayRefund), this.#ownsSlots && holdings.finish('unknown')),
    );
  }

  #inTurn<T>(operation: () => MaybePromise<T>): MaybePromise<T> {
    const result = this.#latest ? this.#latest.then(operation, operation) : operation();
    if (result instanceof Promise) this.#latest = result;
    return result;
  }
}
