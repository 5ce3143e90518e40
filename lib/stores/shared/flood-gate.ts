import { steadyClock } from '../../core/clock.js';
import type { Claim } from '../claim.js';
import { hasId } from '../holds/quota-claim.js';
import type { HeardKey, LastHeard, Refusal } from './last-heard.js';

/** Two refusals this close together make a flood, and the second is repeated for this long. */
const FLOOD_MS = 50;

/** Spares the server a flood of one call, by repeating its refusal for a moment. */
export class FloodGate {
  /** When the last refusal stops being repeated. While it is 0, calls look nothing up. */
  private busyUntil = 0;

  constructor(private readonly heard: LastHeard) {}

  /** Answers a charge if it belongs to a flood, and tells whether it did. */
  refuses(claims: readonly Claim[], names: readonly string[]): boolean {
    if (this.busyUntil === 0) return false;
    const now = steadyClock();
    if (now >= this.busyUntil) this.busyUntil = 0;
    const refusal = this.standingRefusalOf(claims, names);
    if (!refusal || now >= refusal.until) return false;
    for (let index = 0; index < claims.length; index++) {
      claims[index].takeAnswer(refusal.claims[index], now - refusal.heardAt);
    }
    return true;
  }

  /** @param corrections How many this process had made when it sent the charge. */
  noteRefusal(claims: readonly Claim[], names: readonly string[], corrections: number): void {
    if (!claims.every(isRepeatable)) return;
    const now = steadyClock();
    const earlier = this.standingRefusalOf(claims, names);
    let lastsMs = earlier && now - earlier.heardAt <= FLOOD_MS ? FLOOD_MS : 0;
    let holder: HeardKey | undefined;
    let longestMs = 0;
    const copies = claims.map((claim) => claim.copy());
    claims.forEach((claim, index) => {
      const key = this.heard.findOrAdd(names[index]);
      if (key.refusal === earlier) key.refusal = undefined;
      if (claim.retryAfterMs > 0) lastsMs = Math.min(lastsMs, claim.retryAfterMs);
      if (claim.retryAfterMs > longestMs) [holder, longestMs] = [key, claim.retryAfterMs];
    });
    if (holder)
      holder.refusal = { claims: copies, heardAt: now, until: now + lastsMs, corrections };
    if (lastsMs > 0) this.busyUntil = Math.max(this.busyUntil, now + lastsMs);
    this.heard.trim(now);
  }

  /** The refusal of the same call, unless one of its keys has been corrected since. */
  private standingRefusalOf(
    claims: readonly Claim[],
    names: readonly string[],
  ): Refusal | undefined {
    let found: Refusal | undefined;
    let correctedAt = 0;
    for (let index = 0; index < names.length; index++) {
      const key = this.heard.find(names[index]);
      if (!key) return undefined;
      if (key.refusal && isSameCall(claims, key.refusal.claims)) found = key.refusal;
      correctedAt = Math.max(correctedAt, key.correctedAt);
    }
    return found && correctedAt <= found.corrections ? found : undefined;
  }
}

/** A slot or a hold may be freed at any moment, and only the server can start a block. */
function isRepeatable(claim: Claim): boolean {
  const { budget, blockMs, blockedMs, degraded } = claim;
  if (claim.waitsForCalls || hasId(claim)) return false;
  return !degraded && !budget.holdsSlots && (blockMs === 0 || blockedMs > 0);
}

function isSameCall(claims: readonly Claim[], others: readonly Claim[]): boolean {
  return claims.length === others.length && claims.every((a, at) => asksTheSame(a, others[at]));
}

function asksTheSame(a: Claim, b: Claim): boolean {
  return (
    a.cost === b.cost &&
    a.key === b.key &&
    a.budget.id === b.budget.id &&
    a.limit === b.limit &&
    a.rate === b.rate &&
    a.calendar === b.calendar &&
    a.rule.dryRun === b.rule.dryRun &&
    !hasId(a)
  );
}
