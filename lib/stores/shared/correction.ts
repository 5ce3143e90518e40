import { inBackground } from '../../core/background.js';
import { MAX_USED } from '../account.js';
import type { Claim } from '../claim.js';
import { isQuota, type QuotaClaim } from '../holds/quota-claim.js';
import { DOUBT_MS } from './driver.js';

/** A settle that its server has still to take. Those on one key of a quota add up to one. */
export class Correction {
  private arrival: Promise<QuotaClaim | undefined> | undefined;
  private resolve: ((answer: QuotaClaim | undefined) => void) | undefined;
  private timer: NodeJS.Timeout | undefined;

  constructor(readonly claim: Claim) {}

  /** What is lost if it never arrives. It is negative for a refund. */
  get cost(): number {
    const { corrects, cost } = this.claim;
    return corrects ? -cost : cost;
  }

  /** Returns false if the claim has to travel by itself. */
  absorb(later: Claim): boolean {
    const { claim } = this;
    if (!isPlainSettle(claim) || !isPlainSettle(later)) return false;
    claim.cost = Math.min(claim.cost + later.cost, MAX_USED);
    if (later.releases.length > 0) claim.releases = claim.releases.concat(later.releases);
    return true;
  }

  /** Gives the claim once it is answered, or undefined once it is lost or has taken an hour. */
  waitForArrival(): Promise<QuotaClaim | undefined> {
    this.timer ??= inBackground(DOUBT_MS, () => this.tellWaiters(false));
    return (this.arrival ??= new Promise((resolve) => (this.resolve = resolve)));
  }

  tellWaiters(hasArrived: boolean): void {
    clearTimeout(this.timer);
    this.resolve?.(hasArrived ? (this.claim as QuotaClaim) : undefined);
    this.arrival = this.resolve = this.timer = undefined;
  }
}

function isPlainSettle(claim: Claim): claim is QuotaClaim {
  return isQuota(claim) && !claim.ticket && !claim.adjustment;
}
