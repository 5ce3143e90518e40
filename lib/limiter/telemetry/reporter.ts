import { randomUUID } from 'node:crypto';
import { type Observable, Subject } from 'rxjs';
import { Unawaited } from '../../core/background.js';
import type { Clock } from '../../core/clock.js';
import { adopt, attempt } from '../../core/maybe-promise.js';
import type { RuleClaim } from '../../policy/rule.js';
import type { Claim, OutagePolicy } from '../../stores/claim.js';
import { reasonOf } from '../../stores/shared/failure.js';
import type { Fate, StoreObserver } from '../../stores/store.js';
import { decisionOf, isEnforced } from '../decision.js';
import { type Contain, ContainedObservable } from './contained-observable.js';
import type { CallOrigin, ChargeEvent, RateLimitEvent } from './events.js';
import { logFault, logger, type LogThrottle } from '../../log.js';
import type { Metrics } from './metrics.js';

const MEANWHILE: Record<OutagePolicy, string> = {
  local: "limits are counted in each process's memory",
  allow: 'every request is admitted',
  deny: 'limited requests get a 503',
};

const LOSSES: Record<Fate, string> = {
  dropped: 'has not reached',
  unknown: 'may not have reached',
};

/** What is particular to one event of `charges$`. */
interface FinalCost extends Pick<ChargeEvent, 'kind' | 'cost'> {
  /** Present for a call that has an id. */
  id: string | undefined;
  /** Present if a quota took it. */
  time: number | undefined;
  estimated?: boolean;
}

/** Tells logs, subscribers and metrics what happened. With nobody listening it does no work. */
export class Reporter implements StoreObserver {
  readonly events$: Observable<RateLimitEvent>;
  readonly charges$: Observable<ChargeEvent>;
  readonly answered: StoreObserver['answered'];

  /** What async subscribers are still doing, such as writing to the app's ledger. */
  readonly subscribers = new Unawaited();

  private readonly events = new Subject<RateLimitEvent>();
  private readonly charges = new Subject<ChargeEvent>();

  constructor(
    private readonly onStoreError: OutagePolicy,
    readonly metrics: Metrics | undefined,
    readonly throttle: LogThrottle,
    private readonly clock: Clock = () => Date.now(),
  ) {
    this.events$ = new ContainedObservable(this.events, this.containerFor('events$'));
    this.charges$ = new ContainedObservable(this.charges, this.containerFor('charges$'));
    this.answered = metrics && ((seconds) => metrics.storeAnswered(seconds));
  }

  get wantsCharges(): boolean {
    return this.charges.observed;
  }

  /** Whether nobody is to be told of a call. */
  get isIdle(): boolean {
    return !this.metrics && !this.events.observed && !this.charges.observed;
  }

  decided(claims: readonly RuleClaim[], origin?: CallOrigin): void {
    this.metrics?.decided(claims);
    if (this.events.observed) this.announceRefusal(claims, origin);
  }

  charged(
    { id = randomUUID(), time = this.clock(), kind, cost, estimated = false }: FinalCost,
    { policies, key, request, meta }: CallOrigin,
  ): void {
    const origin = { policies: [...policies], key, request, meta };
    this.charges.next({ id, time: new Date(time), kind, cost, estimated, ...origin });
  }

  emit(event: RateLimitEvent): void {
    this.events.next(event);
  }

  /** Logs a fault that callers can cause, at most once a minute for each place. */
  fault(where: string, error: unknown): void {
    if (this.throttle.allows(where)) logFault(where, error);
  }

  wentDown(store: string, error: Error): void {
    const reason = JSON.stringify(reasonOf(error));
    logger.error(
      `${store} is down (${reason}). Until it is back, ${MEANWHILE[this.onStoreError]}. ` +
        'A quota answers 503 unless it has an onStoreError of its own.',
    );
    this.metrics?.storeChanged(false);
    this.emit({ type: 'store-down', store, error });
  }

  cameUp(store: string): void {
    logger.log(`${store} is back.`);
    this.metrics?.storeChanged(true);
    this.emit({ type: 'store-up', store });
  }

  correctionLost(claim: Claim, cost: number, fate: Fate): void {
    const { rule, key } = claim as RuleClaim;
    const policy = rule.scope.label;
    // One outage can lose very many, and `events$` has each.
    if (this.throttle.allows(`lost ${policy}`)) {
      logger.error(
        `A correction of ${cost} on ${JSON.stringify(policy)} ${LOSSES[fate]} the store. ` +
          "Any more in the next minute are only 'correction-lost' events.",
      );
    }
    this.emit({ type: 'correction-lost', policy, key, cost, fate });
  }

  close(): void {
    this.events.complete();
    this.charges.complete();
    this.metrics?.close();
  }

  private containerFor(stream: string): Contain {
    const report = (error: unknown): void => logFault(`A subscriber to ${stream}`, error);
    return (task) => void this.subscribers.add(attempt(() => adopt(task()), report));
  }

  private announceRefusal(claims: readonly RuleClaim[], origin?: CallOrigin): void {
    if (!claims.some(hasRefused)) return;
    const refusals = claims.filter(hasRefused);
    const { rule, key } = refusals.find(isEnforced) ?? refusals[0];
    const { scope, dryRun } = rule;
    const decision = decisionOf(claims);
    this.emit({
      type: 'refused',
      policy: scope.label,
      dryRun,
      decision,
      request: origin?.request,
      key,
    });
  }
}

function hasRefused({ retryAfterMs }: RuleClaim): boolean {
  return retryAfterMs > 0;
}
