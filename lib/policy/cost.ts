import { checkCost, invalid, isCost, show } from '../core/bounds.js';
import { isRecord, unquote } from '../core/loose-input.js';
import type { Numeric } from './limit.js';
import type { Rule } from './rule.js';

/**
 * What a request costs: one number, or one for each unit, as in `{ input: 900, output: 4096 }`.
 * Limits of several units need a record that has them all. A fraction rounds up.
 */
export type Cost = Numeric | Readonly<Record<string, Numeric>>;

/** What `cost` comes to for one of the limits of a request. One that takes no cost counts 1. */
export function amountOf(
  cost: unknown,
  rule: Rule,
  all: readonly { rule: Rule }[],
  subject: string,
): number {
  if (!rule.takesCost) return 1;
  const { unit } = rule;
  if (typeof cost === 'object' && isRecord(cost)) {
    return amountIn(unit, Object.hasOwn(cost, unit) ? cost[unit] : undefined, subject);
  }
  const amount = checkCost(typeof cost === 'number' ? cost : unquote(cost), subject);
  for (const { rule: other } of all) {
    if (!other.takesCost || other.unit === unit) continue;
    throw invalid(subject, `a record with the units ${show(unit)} and ${show(other.unit)}`, cost);
  }
  return amount;
}

/** The unit is worded only for an error, since that takes longer than a whole decision. */
function amountIn(unit: string, value: unknown, subject: string): number {
  const amount = unquote(value);
  return checkCost(amount, isCost(amount) ? subject : `${subject} in the unit ${show(unit)}`);
}

/** Throws unless a cost is well formed, whichever limits it may meet. */
export function checkCostForm(cost: unknown, subject: string): void {
  if (!isRecord(cost)) checkCost(unquote(cost), subject);
  else if (Object.keys(cost).length === 0) throw invalid(subject, 'a record with a unit', cost);
  else {
    for (const [unit, amount] of Object.entries(cost)) amountIn(unit, amount, subject);
  }
}

const takesCost = ({ rule }: { rule: Rule }): boolean => rule.takesCost;

/** Like {@link applyCost}, for the `cost` of a call in code. That is checked even if no limit takes it. */
export function applyGivenCost(
  claims: readonly { rule: Rule; cost: number }[],
  cost: unknown,
): void {
  if (!claims.some(takesCost)) checkCostForm(cost, 'cost');
  applyCost(claims, cost, 'cost');
}

/** Sets the cost of each claim. If it throws, no claim should be used. */
export function applyCost(
  claims: readonly { rule: Rule; cost: number }[],
  cost: unknown,
  subject: string,
): void {
  for (const claim of claims) claim.cost = amountOf(cost, claim.rule, claims, subject);
}
