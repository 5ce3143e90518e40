import { digest } from '../core/digest.js';
import { type Budget, Claim, type ClaimRule } from './claim.js';
import { ID_WINDOW_MS } from './holds/ticket.js';

/** Few enough to be an exact double. */
const ALERT_BYTES = 6;

const MARKER_RULE: ClaimRule = { dryRun: false, onStoreError: 'deny' };

export function isMarker(claim: Claim): boolean {
  return claim.rule === MARKER_RULE;
}

/**
 * Groups the claims of an adjustment by key, and puts a marker before each group: a charge of 1 on
 * a limit of 1 that is named after the id. It has the group's key, so a store decides them together.
 * Claims that have no id, or have their markers, come back as they are.
 */
export function withMarkers(claims: readonly Claim[]): readonly Claim[] {
  const id = claims[0]?.adjustment?.id;
  if (id === undefined) return claims;
  const budget: Budget = {
    // Part of the stored formats.
    id: `id:${id}`,
    algorithm: 'sliding-window',
    windowMs: ID_WINDOW_MS,
    holdsSlots: false,
  };
  const groups = new Map<string, Claim[]>();
  for (const claim of claims) {
    let group = groups.get(claim.key);
    if (!group) groups.set(claim.key, (group = [new Claim(MARKER_RULE, budget, claim.key, 1)]));
    group.push(claim);
  }
  return [...groups.values()].flat();
}

/** The number by which a quota remembers an alert's id. Part of the stored formats. */
export function alertNumberOf({ adjustment }: Claim): number {
  return Buffer.from(digest(adjustment?.id ?? ''), 'base64url').readUIntBE(0, ALERT_BYTES);
}
