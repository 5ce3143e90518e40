import type { MaybePromise } from '../core/maybe-promise.js';
import type { RuleClaim } from '../policy/rule-claim.js';
import {
  type ImmediateStore,
  isImmediate,
  type Operation,
  type Store,
  type Verdict,
} from '../stores/store.js';
import type { Reporter } from './reporter.js';
import { WaitingRoom } from './waiting/waiting-room.js';

/** The way to the store, for the guard and the service alike. Only a `LoneLimit` goes past it. */
export class Engine {
  readonly waitingRoom = new WaitingRoom(this);
  /** The store, if it decides at once. Going to it directly feeds no metric and wakes no waiter. */
  readonly immediateStore: ImmediateStore | undefined;

  constructor(
    private readonly store: Store,
    readonly reporter: Reporter,
  ) {
    this.immediateStore = isImmediate(store) ? store : undefined;
  }

  get isImmediate(): boolean {
    return this.immediateStore !== undefined;
  }

  run(operation: Operation, claims: readonly RuleClaim[]): MaybePromise<Verdict[]> {
    if (claims.length === 0) return [];
    const answer = this.store.run(operation, claims);
    const frees = operation === 'refund' || operation === 'reset';
    if (!frees && !this.reporter.metrics) return answer;
    return Array.isArray(answer)
      ? this.afterwards(claims, frees, answer)
      : answer.then(this.afterwards.bind(this, claims, frees));
  }

  close(): void {
    this.store.close();
    this.reporter.close();
  }

  private afterwards(claims: readonly RuleClaim[], frees: boolean, verdicts: Verdict[]): Verdict[] {
    this.reporter.metrics?.moved(frees ? 'refunded' : 'charged', claims, verdicts);
    if (frees) this.waitingRoom.wake(claims);
    return verdicts;
  }
}
