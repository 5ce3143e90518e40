import { setImmediate } from 'node:timers/promises';
import { Unawaited } from '../core/background.js';
import { attempt, type Pending } from '../core/maybe-promise.js';
import type { RuleClaim } from '../policy/rule.js';
import { givesBack } from '../stores/claim.js';
import { isQuota } from '../stores/holds/quota-claim.js';
import { Deadline } from '../stores/shared/deadline.js';
import { PATIENCE } from '../stores/shared/driver.js';
import type { Operation } from '../stores/operation.js';
import type { Store } from '../stores/store.js';
import { Alerts } from './charge/alerts.js';
import { Unsettled } from './charge/unsettled.js';
import { logFault } from '../log.js';
import type { Reporter } from './telemetry/reporter.js';
import { WaitingRoom } from './waiting/waiting-room.js';

const FREEING: Operation[] = ['credit', 'reset', 'unblock'];

/** The one way to the store, and what the calls of one app share beside it. */
export class Engine {
  readonly waitingRoom = new WaitingRoom(this.run.bind(this) as Store['run']);
  readonly unsettled = new Unsettled();
  readonly alerts: Alerts;
  /** The corrections that no caller waits for. */
  readonly corrections = new Unawaited();

  constructor(
    readonly store: Store,
    readonly reporter: Reporter,
    private readonly timeoutMs: number,
  ) {
    this.alerts = new Alerts(store, reporter);
  }

  run(operation: Operation, claims: readonly RuleClaim[], isWaiting?: boolean): Pending {
    if (claims.length === 0) return;
    const asking = this.store.run(operation, claims, isWaiting);
    if (operation === 'charge' && !this.reporter.metrics) return asking;
    if (asking) return asking.then(this.noteMoves.bind(this, operation, claims));
    this.noteMoves(operation, claims);
  }

  /** Forgets keys, and what this process has yet to tell of them. */
  async reset(claims: readonly RuleClaim[]): Promise<void> {
    await this.run('reset', claims);
    this.alerts.forget(claims);
    for (const charge of this.unsettled.charges) charge.forgetLocal(claims);
  }

  /** Starts a correction that no caller waits for. `flush` does, and its fault is logged. */
  correct(subject: string, correction: () => unknown): Pending {
    return this.corrections.add(attempt(correction, (error) => logFault(subject, error)));
  }

  flush(): Promise<void> {
    const { corrections } = this;
    const { subscribers } = this.reporter;
    return Deadline.run(this.timeoutMs * PATIENCE, async (deadline) => {
      // A connection that has just closed may not have told its call yet.
      await setImmediate();
      // A correction may still be working out its cost, and reach the store only then.
      await deadline.race(corrections.settled());
      await deadline.race(Promise.all([corrections.settled(), this.store.flush?.(deadline)]));
      // A cost that an outage held back may have a later one waiting behind it.
      await setImmediate();
      await deadline.race(corrections.settled());
      await deadline.race(subscribers.settled());
    });
  }

  /** Flushes for an app that is closing, where an estimate that is still open then is final. */
  async drain(): Promise<void> {
    await this.flush();
    if (this.unsettled.expireAll()) await this.flush();
  }

  async close(): Promise<void> {
    await this.drain();
    // The store reports what it cannot deliver of those that were opened during the last flush.
    this.unsettled.expireAll();
    this.store.close?.();
    // The charges that waited for the store now hear that it is given up on.
    await setImmediate();
    this.reporter.close();
  }

  private noteMoves(operation: Operation, claims: readonly RuleClaim[]): void {
    this.reporter.metrics?.moved(claims, FREEING.includes(operation));
    if (this.waitingRoom.isEmpty) return;
    this.waitingRoom.wake(FREEING.includes(operation) ? claims : claims.filter(makesRoom));
  }
}

function makesRoom(claim: RuleClaim): boolean {
  if (!isQuota(claim)) return givesBack(claim);
  return givesBack(claim) || claim.releases.length > 0 || claim.ticket?.cancels !== undefined;
}
