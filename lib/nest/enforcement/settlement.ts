import { adopt, andThen, attempt, type MaybePromise } from '../../core/maybe-promise.js';
import { logFault } from '../../limiter/log.js';
import type { Reservation } from '../../limiter/reservation.js';
import type { RateLimitRequest } from '../../policy/request.js';
import type { ActualCost } from '../discovery/cost-source.js';

/** Settles a reservation from what a handler gives. A fault in `actual` is logged, and no more. */
export class Settlement {
  /** The last cost that `actual` gave. */
  private cost: MaybePromise<unknown>;
  private hasFaulted = false;

  constructor(
    private readonly actual: ActualCost,
    private readonly request: RateLimitRequest,
    private readonly reservation: Reservation,
    private readonly label: string,
  ) {}

  see(item: unknown): void {
    const earlier = this.cost;
    const answer = this.contain(() => adopt(this.actual(item, this.request)));
    this.cost = andThen(answer, (cost) => cost ?? earlier);
  }

  /** What was seen of a stream that was cut short may not be all, so it earns no refund. */
  close(isComplete: boolean): void {
    void this.contain(() =>
      andThen(this.cost, (cost) =>
        cost === undefined
          ? undefined
          : this.reservation.close(cost, isComplete && !this.hasFaulted),
      ),
    );
  }

  private contain(task: () => unknown): MaybePromise<unknown> {
    return attempt(task, (error) => {
      if (!this.hasFaulted) logFault(`The actual cost of ${this.label}`, error);
      this.hasFaulted = true;
    });
  }
}
