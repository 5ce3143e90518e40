import { hasId, isQuota, movesQuota, type QuotaClaim } from '../holds/quota-claim.js';
import { Correction } from './correction.js';
import type { Call } from './driver.js';
import type { Failure } from './failure.js';
import type { Outbox } from './outbox.js';

/** Each call that waits keeps its request in memory. Further ones are delivered all the same. */
const MAX_WAITERS = 50_000;

/**
 * Keeps a quota exact through an outage. A cost that is final reaches the server exactly once, and
 * whatever else the server did without answering is undone.
 */
export class QuotaDelivery {
  private waiterCount = 0;

  constructor(private readonly outbox: Outbox) {}

  /** For a call whose caller gets a 503 or a local answer. One with an id stands, since it is to be repeated. */
  undo({ operation, claims, names }: Call, failure: Failure): void {
    if (!failure.mayHaveApplied) return;
    claims.forEach((claim, index) => {
      if (!isQuota(claim) || !movesQuota(operation, claim)) return;
      if (operation === 'settle' && claim.spending === 'final') return;
      const { cost, spending } = claim;
      if (hasId(claim)) {
        claim.late = new Promise((resolve) =>
          failure.trace(index, (outcome) => {
            // Unlike that of a settle, the repeat of an adjustment would not tell of it.
            if (outcome === 'unknown' && !claim.ticket)
              this.outbox.lose(claim, operation === 'credit' ? -cost : cost, outcome);
            resolve(typeof outcome === 'string' ? undefined : (outcome as QuotaClaim));
          }),
        );
        return;
      }
      failure.trace(index, (outcome) => {
        // A hold that cannot be traced lapses by itself.
        if (outcome === 'unknown' && spending === 'final')
          this.outbox.lose(claim, operation === 'credit' ? cost : -cost, outcome);
        if (typeof outcome === 'string' || outcome.amount === 0) return;
        this.outbox.correct((outcome as QuotaClaim).reversal(operation), names[index]);
      });
    });
  }

  /** For a charge that was decided locally. The `HoldRenewer` takes a hold to the server. */
  charge(claim: QuotaClaim, name: string): void {
    if (claim.hold) claim.hold.until = 0;
    else if (claim.amount > 0 && claim.spending === 'final')
      this.expect(claim, this.outbox.correct(claim.another(claim.amount, 'final'), name));
  }

  settle(claim: QuotaClaim, name: string, failure: Failure, index: number): void {
    const due = claim.copy();
    due.releases = claim.releases.filter(({ until }) => until > 0);
    claim.amount = Math.abs(claim.cost);
    if (claim.spending === 'refundable') {
      claim.hold = { until: 0, amount: claim.cost, hasId: false };
      due.cost = 0;
      due.spending = 'final';
    }
    const isFinal = due.cost !== 0 || due.ticket !== undefined;
    if (!isFinal && due.releases.length === 0) return;
    const correction = failure.isRetriable ? this.outbox.correct(due, name) : new Correction(due);
    if (isFinal) this.expect(claim, correction);
    if (correction && !failure.isRetriable)
      failure.trace(index, (outcome) => this.outbox.conclude(correction, name, outcome));
  }

  private expect(claim: QuotaClaim, correction: Correction | undefined): void {
    if (!correction || this.waiterCount === MAX_WAITERS) return;
    this.waiterCount++;
    claim.late = correction.waitForArrival().finally(() => this.waiterCount--);
  }
}
