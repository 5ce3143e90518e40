import { LRUCache } from 'lru-cache';
import { snapToWhole } from '../../core/bounds.js';
import { digest } from '../../core/digest.js';
import { storedKey } from '../../core/keyspace/stored-key.js';
import { andThen, both, type Pending } from '../../core/maybe-promise.js';
import type { Rule, RuleClaim } from '../../policy/rule.js';
import { isQuota, type QuotaClaim } from '../../stores/holds/quota-claim.js';
import type { Store } from '../../stores/store.js';
import type { CallOrigin } from '../telemetry/events.js';
import type { Reporter } from '../telemetry/reporter.js';

/** Emits a quota's `alertAt`, by its use alone. The store lets one process do so, once in a period. */
export class Alerts {
  /** By key, the alerts that a shared store has said are taken, so that no later charge asks again. */
  private readonly taken = new LRUCache<string, Set<string>>({ max: 20_000 });

  constructor(
    private readonly store: Store,
    private readonly reporter: Reporter,
  ) {}

  /** @param claim Its answer is the latest word on a key that has just taken a final cost. */
  check(claim: RuleClaim, origin: CallOrigin): Pending {
    if (!claim.rule.alertAt || !isQuota(claim) || claim.degraded) return;
    const taken = this.taken.get(storedKey(claim.key));
    let asking: Pending = undefined;
    for (const share of claim.rule.alertAt) {
      const threshold = Math.max(Math.ceil(snapToWhole(share * claim.limit)), 1);
      // A count that has fallen may have started afresh, which only the store knows.
      if (claim.use < threshold) taken?.delete(nameOf(claim, share));
      else if (!taken?.has(nameOf(claim, share)))
        asking = both(asking, this.raise(claim.another(threshold), share, origin));
    }
    return asking;
  }

  /** For keys that have been reset. */
  forget(claims: readonly RuleClaim[]): void {
    for (const { key } of claims) this.taken.delete(storedKey(key));
  }

  private raise(alert: QuotaClaim<Rule>, share: number, origin: CallOrigin): Pending {
    const { rule, budget, key, limit } = alert;
    alert.adjustment = { id: digest(`alert ${share} ${limit} ${budget.id}`), chargedAt: undefined };
    const asking = this.store.run('alert', [alert]);
    return andThen(asking, () => {
      const { use, degraded, isRepeat } = alert;
      if (degraded || use < alert.cost) return;
      const taken = this.taken.get(storedKey(key)) ?? new Set<string>();
      if (asking) this.taken.set(storedKey(key), taken.add(nameOf(alert, share)));
      if (isRepeat) return;
      const about = { policy: rule.scope.label, name: rule.name, key, request: origin.request };
      this.reporter.emit({ type: 'alert', ...about, share, used: use, limit });
    });
  }
}

function nameOf({ budget, limit, period }: RuleClaim, share: number): string {
  return `${share} ${limit} ${period?.index} ${period?.start} ${budget.id}`;
}
