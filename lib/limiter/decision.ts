import { quotient } from '../core/algorithms/exact-division.js';
import type { RuleClaim } from '../policy/rule.js';

/** How one limit stands after a decision. */
export interface LimitStatus {
  /** Its `name`, or the default, such as `chat-user-tokens-60s`. */
  name: string;
  /** `'concurrency'` for a concurrency limit. */
  unit: string;
  /**
   * Its window, the time to refill its `burst`, or the length of a quota's present period. It is 0
   * for a concurrency limit.
   */
  windowMs: number;
  /** Whether the request fits this limit. In a dry run it may not, and still be admitted. */
  allowed: boolean;
  /** Its amount for this caller. */
  limit: number;
  /** What is left. It is 0 while the key is blocked. */
  remaining: number;
  /** The time until the whole limit is available again. */
  resetMs: number;
}

/**
 * The answer to one request. `limit`, `remaining` and `resetMs` are those of the limit that
 * refused with the longest wait, or else of the tightest. With no limit at all, `limit` and
 * `remaining` are `Infinity`.
 */
export interface Decision {
  /** Whether the request was admitted. If not, nothing was charged. */
  allowed: boolean;
  /** Why it was refused. `'COST_EXCEEDS_LIMIT'` means that waiting cannot help. */
  code?: 'RATE_LIMITED' | 'COST_EXCEEDS_LIMIT' | 'QUOTA_EXHAUSTED';
  /** 0 when allowed, `Infinity` when waiting cannot help, and else the exact wait. */
  retryAfterMs: number;
  /** The amount of the limit that speaks for the decision. */
  limit: number;
  /** What is left of that limit. */
  remaining: number;
  /** The time until that limit is whole again. */
  resetMs: number;
  /** Every limit that applied. */
  limits: LimitStatus[];
  /** Whether it was decided without the store, which was down. */
  degraded: boolean;
}

/** How much of one limit a caller has used. */
export interface LimitUsage {
  /** Its `name`, or the default. */
  name: string;
  /** `'concurrency'` for a concurrency limit. */
  unit: string;
  /** Its amount for this caller. */
  limit: number;
  /** It includes open estimates, and may be above the limit. */
  used: number;
  /** The part of `used` that a quota holds for calls whose cost is not final. 0 on any other limit. */
  held: number;
  /** What is left. It is 0 while the key is blocked. */
  remaining: number;
  /** The time until the whole limit is available again. */
  resetMs: number;
  /** How long the key is still locked out. */
  blockedMs: number;
}

/** The limits of a decision that refused it, where a dry run refused too. */
const enforcedRefusals = new WeakMap<Decision, string[]>();

export function isEnforced({ rule }: RuleClaim): boolean {
  return !rule.dryRun;
}

/** The limit that speaks for all. A dry run does so only where none is enforced. */
export function leadOf(claims: readonly RuleClaim[]): RuleClaim | undefined {
  if (claims.length <= 1) return claims[0];
  if (claims.every(isEnforced)) return slowestOf(claims) ?? tightestOf(claims);
  const enforced = claims.filter(isEnforced);
  return enforced.length > 0 ? leadOf(enforced) : tightestOf(claims);
}

function slowestOf(claims: readonly RuleClaim[]): RuleClaim | undefined {
  let slowest: RuleClaim | undefined;
  for (const claim of claims)
    if (claim.retryAfterMs > (slowest?.retryAfterMs ?? 0)) slowest = claim;
  return slowest;
}

/** The one with the least share left, unless another that costs the same has less left. */
function tightestOf(claims: readonly RuleClaim[]): RuleClaim {
  let tightest = claims[0];
  for (const claim of claims) if (shareLeft(claim) < shareLeft(tightest)) tightest = claim;
  for (const claim of claims) {
    if (claim.cost === tightest.cost && claim.remaining < tightest.remaining) tightest = claim;
  }
  return tightest;
}

function shareLeft({ limit, remaining }: RuleClaim): number {
  if (remaining === 0 || remaining === Infinity) return remaining;
  return remaining / limit;
}

/** Most decisions are of one limit that fits. V8 inlines that part only if it is short. */
export function decisionOf(claims: readonly RuleClaim[]): Decision {
  const limits = claims.length === 1 ? [statusOf(claims[0])] : claims.map(statusOf);
  const { allowed, limit, remaining, resetMs } = limits[0] ?? UNLIMITED;
  const degraded = claims.length > 0 && claims[0].degraded;
  const decision = { allowed: true, retryAfterMs: 0, limit, remaining, resetMs, limits, degraded };
  if (claims.length > 1 || !allowed) followLead(decision, leadOf(claims) as RuleClaim, claims);
  return decision;
}

const UNLIMITED = { allowed: true, limit: Infinity, remaining: Infinity, resetMs: 0 };

function followLead(decision: Decision, lead: RuleClaim, claims: readonly RuleClaim[]): void {
  decision.limit = lead.limit;
  decision.remaining = lead.remaining;
  decision.resetMs = lead.resetMs;
  decision.degraded = claims.some(({ degraded }) => degraded);
  if (lead.retryAfterMs === 0 || !isEnforced(lead)) return;
  const rateCode = lead.retryAfterMs === Infinity ? 'COST_EXCEEDS_LIMIT' : 'RATE_LIMITED';
  decision.allowed = false;
  decision.retryAfterMs = lead.retryAfterMs;
  decision.code = lead.calendar && !lead.waitsForCalls ? 'QUOTA_EXHAUSTED' : rateCode;
  if (!claims.every(isEnforced))
    enforcedRefusals.set(decision, violatedBy(decisionOf(claims.filter(isEnforced))));
}

function statusOf(claim: RuleClaim): LimitStatus {
  return {
    name: claim.rule.name,
    unit: claim.rule.unit,
    windowMs: windowOf(claim),
    allowed: claim.retryAfterMs === 0,
    limit: claim.limit,
    remaining: claim.remaining,
    resetMs: claim.resetMs,
  };
}

/** See {@link LimitStatus.windowMs}. */
export function windowOf({ rule, budget, limit, rate, calendar, period }: RuleClaim): number {
  if (calendar) {
    // A claim that no store answered has no period.
    const { start, end } = period ?? calendar.periodAt(Date.now());
    return end - start;
  }
  if (rule.holdsSlots) return 0;
  if (rule.burst === undefined || limit === 0 || limit === Infinity) return budget.windowMs;
  const refill = Math.max(rate, 1);
  return quotient(limit, budget.windowMs, refill - 1, refill);
}

/** The names of the limits that refused a request. */
export function violatedBy(decision: Decision): string[] {
  return (
    enforcedRefusals.get(decision) ??
    decision.limits.filter(({ allowed }) => !allowed).map(({ name }) => name)
  );
}
