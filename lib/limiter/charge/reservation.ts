import type { MaybePromise } from '../../core/maybe-promise.js';
import type { CheckedCost, Cost } from '../../policy/cost.js';
import type { RateLimitRequest } from '../../policy/request.js';
import type { RuleClaim } from '../../policy/rule.js';
import { type Decision, decisionOf } from '../decision.js';
import { logFault } from '../../log.js';
import { ACTUAL_COST, type Charge } from './charge.js';
import type { Accuracy } from './owed.js';

/**
 * An estimate that counts on its limits until the true cost is known. The first `settle` or `cancel`
 * wins. One that is never settled pays its estimate, but on a quota not if it has an `id` or its
 * process dies.
 *
 * Get one from `LimiterService.reserve`, or in a handler from `@Reserved()`. In a unit test any
 * object with these members is one.
 */
export abstract class Reservation {
  /** The decision that admitted the request. */
  abstract readonly decision: Decision;

  /** Aborts when a metered stream is cut or the client leaves. Pass it to the provider's SDK. */
  abstract readonly signal: AbortSignal;

  /**
   * Corrects the charge to the total that was used, extensions included. What was not used goes
   * back to the charge that it came from. An overrun is charged now, even past the limit.
   * It works after the response has closed, and does not reject when the store is down.
   */
  abstract settle<T extends Cost>(actual: CheckedCost<T>): Promise<void>;

  /** Gives everything back, request counts too. */
  abstract cancel(): Promise<void>;

  /**
   * Charges more now, if it fits. If the decision is not `allowed`, nothing more was charged: cut
   * the stream off there, and settle.
   *
   * @throws If the reservation has been settled or cancelled.
   */
  abstract extend<T extends Cost>(more: CheckedCost<T>): Promise<Decision>;
}

export const METER: unique symbol = Symbol('meter');
export const CHECK: unique symbol = Symbol('check');

/** A `CostEstimate` that needs more than `actual` can say. It is asked in the place of that. */
export interface Metering {
  /** Called at start-up. It throws, naming `subject`, if it cannot serve in a decorator. */
  [CHECK]?(subject: string): void;
  /** Takes over settling, and returns what to send in the place of the handler's result. */
  [METER](result: unknown, reservation: Reservation, request: RateLimitRequest): unknown;
}

/** The handle on a {@link Charge} that the guard and the service give out, and a meter takes. */
export class OpenReservation implements Reservation {
  static {
    // V8 does not inline the constructor of a class that `extends`, which costs a reserve 7%.
    Object.setPrototypeOf(this.prototype, Reservation.prototype);
  }

  readonly #charge: Charge;
  readonly #claims: readonly RuleClaim[];
  /** Whether a meter has closed it, and is still working out the price. */
  #isPricing = false;
  /** These are made when first needed, since most calls never look at them. */
  #decision: Decision | undefined;
  #controller: AbortController | undefined;

  /** @param claims Those that admitted the call. */
  constructor(charge: Charge, claims: readonly RuleClaim[]) {
    this.#charge = charge;
    this.#claims = claims;
  }

  get decision(): Decision {
    return (this.#decision ??= decisionOf(this.#claims));
  }

  get isClosed(): boolean {
    return this.#isPricing || this.#charge.isClosed;
  }

  get request(): RateLimitRequest | undefined {
    return this.#charge.origin.request;
  }

  get signal(): AbortSignal {
    return (this.#controller ??= new AbortController()).signal;
  }

  abort(reason?: unknown): void {
    (this.#controller ??= new AbortController()).abort(reason);
  }

  async settle(actual: unknown): Promise<void> {
    if (!this.#isPricing) return this.#charge.settle(actual, 'exact', 'hand') as MaybePromise<void>;
  }

  async cancel(): Promise<void> {
    if (!this.#isPricing) await this.#charge.cancel();
  }

  async extend(more: unknown): Promise<Decision> {
    if (this.isClosed) throw new Error('A settled or cancelled reservation cannot be extended');
    return this.#charge.extend(more);
  }

  /** Hands it to a meter. Only the first settle counts, so a second meter's calls would be free. */
  track(): this {
    if (this.isClosed || this.#charge.isMetered) {
      throw new Error(
        `This reservation is ${this.isClosed ? 'settled' : 'tracked'} already. ` +
          'Reserve for each call, or chain the calls into one stream',
      );
    }
    this.#charge.meter();
    return this;
  }

  /** For more room it waits ahead of every waiting call, until `signal` aborts. */
  resize(total: Record<string, number>, maxWaitMs: number): Promise<Decision> {
    const { signal } = this;
    const wait = { maxWaitMs, signal, priority: Infinity, tenant: '', neverBlocks: true };
    return this.#charge.resize(total, wait);
  }

  /** Settles for a meter. A bad price is logged, and what is held is kept. */
  async close(actual: Promise<Record<string, number>>, accuracy: Accuracy): Promise<void> {
    const charge = this.#charge;
    this.#isPricing = true;
    await charge.engine.correct('Settling', async () => {
      try {
        await charge.settle(await actual, accuracy);
      } catch (error) {
        logFault(ACTUAL_COST, error);
        await charge.close('settled');
      }
    });
  }
}
