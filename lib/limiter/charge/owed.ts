import { type Amounts, amountInUnit } from '../../policy/cost.js';
import type { Rule } from '../../policy/rule.js';

/**
 * - `'held'`: its estimate is charged, and its true cost is still to come.
 * - `'settled'`: its cost is known. A plain cost is settled from the start.
 * - `'void'`: it was cancelled, or refused after its early limits had been charged.
 * - `'kept'`: no cost came, so it pays what it holds. A late settle or cancel still counts.
 * - `'lapsed'`: its handler has not started, and is not expected to.
 */
export type ChargeState = 'held' | 'settled' | 'void' | 'kept' | 'lapsed';

/**
 * - `'exact'`: the app or the provider has said so.
 * - `'estimated'`: it is a guess, or a count of our own.
 * - `'partial'`: it may not be all, so it earns no refund.
 */
export type Accuracy = 'exact' | 'estimated' | 'partial';

/** All that decides what a call pays. */
export interface Facts {
  state: ChargeState;
  /** The cost that was given in the place of the estimate. */
  actual: Amounts | undefined;
  accuracy: Accuracy;
  /** Present if the app or a meter settles it, which no outcome of the request undoes. */
  settledBy: 'hand' | 'meter' | undefined;
  /** Present once the call is over: the limits whose `count` is of the other outcome. */
  uncounted: readonly Rule[] | undefined;
  /** It was open for an hour or until the app closed, so its outcome is no longer waited for. */
  isOverdue: boolean;
}

/** What a limit is owed, or undefined where the call does not count on it at all. */
export function amountOwed(
  { rule, held, isVoid }: { rule: Rule; held: number; isVoid: boolean },
  facts: Readonly<Facts>,
): number | undefined {
  const { state, actual, uncounted } = facts;
  if (rule.holdsSlots) return uncounted ? undefined : held;
  if (state === 'void') return undefined;
  if (uncounted?.includes(rule) && dependsOnOutcome(rule, facts)) return undefined;
  if (!rule.takesCost) return held;
  // The estimate is for work that never ran, but a failed attempt counts whether or not it did.
  if (state === 'lapsed' && (rule.count !== 'failures' || isVoid)) return undefined;
  if (actual === undefined) return held;
  const amount = amountInUnit(actual, rule.unit);
  return facts.accuracy === 'partial' && held > amount ? held : amount;
}

/** Whether that amount is not expected to change. */
export function isFinal(rule: Rule, facts: Readonly<Facts>): boolean {
  if (facts.state === 'held') return false;
  return facts.uncounted !== undefined || facts.isOverdue || !dependsOnOutcome(rule, facts);
}

function dependsOnOutcome({ count, takesCost }: Rule, { settledBy }: Readonly<Facts>): boolean {
  return count !== 'all' && !(takesCost && settledBy);
}
