import { LRUCache } from 'lru-cache';
import { snapToWhole } from '../../core/bounds.js';
import { digest } from '../../core/digest.js';
import { storedKey } from '../../core/keyspace/stored-key.js';
import { andThen, both, type Pending } from '../../core/maybe-promise.js';
import type { RuleClaim } from '../../policy/rule.js';
import type { Store } from '../../stores/store.js';
import type { CallOrigin } from '../telemetry/events.js';
import type { Reporter } from '../telemetry/reporter.js';
import type { LimitCharge } from './limit-charge.js';

/** Emits a quota's `alertAt`. The store lets one process do so, once in a period. */
export class Alerts {
  /** By key, the alerts that a shared store has said are taken, so that no later charge asks again. */
  private readonly taken = new LRUCache<string, Set<string>>({ max: 20_000 });
  /** By key, this process's charges that are not final. They are no reason for an alert. */
  private readonly open = new Map<string, Set<LimitCharge>>();

  constructor(
    private readonly store: Store,
    private readonly reporter: Reporter,
  ) {}

  /** Takes note of how a charge on a quota with alerts stands. */
  note(charge: LimitCharge, isFinal: boolean, origin: CallOrigin): Pending {
    const key = storedKey(charge.claim.key);
    const open = this.open.get(key);
    if (!isFinal) return void this.open.set(key, (open ?? new Set<LimitCharge>()).add(charge));
    if (open?.delete(charge) && open.size === 0) this.open.delete(key);
    if (!charge.isVoid) return this.check(charge.answer, origin);
  }

  /** @param claim Its answer is the latest word on a key whose charge has just become final. */
  check(claim: RuleClaim, origin: CallOrigin): Pending {
    const taken = this.taken.get(storedKey(claim.key));
    let asking: Pending = undefined;
    for (const share of claim.rule.alertAt ?? []) {
      const threshold = Math.max(Math.ceil(snapToWhole(share * claim.limit)), 1);
      // A count that has fallen may have started afresh, which only the store knows.
      if (claim.used < threshold) taken?.delete(nameOf(claim, share));
      else if (!taken?.has(nameOf(claim, share)))
        asking = both(asking, this.raise(claim, share, threshold, origin));
    }
    return asking;
  }

  /** For keys that have been reset. */
  forget(claims: readonly RuleClaim[]): void {
    for (const { key } of claims) this.taken.delete(storedKey(key));
  }

  private raise(claim: RuleClaim, share: number, threshold: number, origin: CallOrigin): Pending {
    const { rule, budget, key, limit } = claim;
    const alert = claim.another(threshold + this.openOn(claim));
    alert.adjustment = { id: digest(`alert ${share} ${limit} ${budget.id}`), chargedAt: undefined };
    const asking = this.store.run('alert', [alert]);
    return andThen(asking, () => {
      const { used, degraded, isRepeat } = alert;
      if (degraded || used < alert.cost) return;
      const taken = this.taken.get(storedKey(key)) ?? new Set<string>();
      if (asking) this.taken.set(storedKey(key), taken.add(nameOf(claim, share)));
      if (isRepeat) return;
      const about = { policy: rule.scope.label, name: rule.name, key, request: origin.request };
      this.reporter.emit({ type: 'alert', ...about, share, used, limit });
    });
  }

  /** What this process has open on a claim's key. */
  private openOn(latest: RuleClaim): number {
    let sum = 0;
    for (const charge of this.open.get(storedKey(latest.key)) ?? []) {
      const { answer: claim, held } = charge;
      // A late settle's answer may still be of the period before the store's.
      const periodsAhead = (claim.period?.index ?? 0) - (latest.period?.index ?? 0);
      if (claim.budget.id !== latest.budget.id || periodsAhead < 0) continue;
      sum += held;
      // It may become final with no further answer, and must then know how full its key is.
      if (periodsAhead === 0 && claim.used < latest.used) charge.hear(latest);
    }
    return sum;
  }
}

function nameOf({ budget, limit, period }: RuleClaim, share: number): string {
  return `${share} ${limit} ${period?.index} ${period?.start} ${budget.id}`;
}
