import { checkCost, invalid, isCost, show, snapToWhole } from '../core/bounds.js';
import { isDecimal, isRecord, unquote } from '../core/loose-input.js';
import type { Amount } from './limit.js';
import type { Rule } from './rule.js';

/** TypeScript lets a type from an `interface` stand for a record only if the record is of `any`. */
interface InterfaceRecord {
  // oxlint-disable-next-line typescript/no-explicit-any
  readonly [unit: string]: any;
  // These rule out a promise, a list, a function and a `CostEstimate`.
  then?: never;
  length?: never;
  call?: never;
  estimate?: never;
  actual?: never;
  actualOnError?: never;
}

/**
 * What a request costs: one amount, or one for each unit, as in `{ input: 900, output: 4096 }`.
 * Limits of several units need a record that has them all. A fraction rounds up.
 */
export type Cost = Amount | Readonly<Record<string, Amount>> | InterfaceRecord;

/** A cost whose type is known, with each of its fields checked. */
export type CheckedCost<T> = T &
  (T extends Amount ? unknown : { readonly [Unit in keyof T]: Amount });

/** A cost that the app got wrong, whatever its client sent. */
export class CostMistake extends TypeError {}

/** A limit of so many dollars is surely meant to count small sums, which would each round up to 1. */
const SMALL_CURRENCY_LIMIT = 100_000;

/** A limit, as far as pricing needs to know it. */
export interface Priced {
  readonly rule: Rule;
  readonly limit: number;
}

export function isByUnit(cost: unknown): cost is Record<string, unknown> {
  return typeof cost === 'object' && isRecord(cost) && !isDecimal(cost);
}

/** What `cost` comes to for one of the limits of a request. One that takes no cost counts 1. */
export function amountOf(
  cost: unknown,
  own: Priced,
  all: readonly Priced[],
  subject: string,
): number {
  if (!own.rule.takesCost) return 1;
  if (typeof cost === 'number' && cost > 0 && (cost | 0) === cost && all.length === 1) return cost;
  const { unit } = own.rule;
  if (isByUnit(cost)) {
    if (Object.hasOwn(cost, unit)) return amountFor(own, cost[unit], subject);
    const units = Object.keys(cost).slice(0, 16).map(show).join(', ') || 'none';
    throw new CostMistake(
      `${subject} in the unit ${show(unit)} must be a finite number from 0 up, but is missing. It has ${units}`,
    );
  }
  const amount = amountFor(own, cost, subject, false);
  for (let index = 0; index < all.length; index++) {
    const { rule } = all[index];
    if (!rule.takesCost || rule.unit === unit) continue;
    const expected = `a record with the units ${show(unit)} and ${show(rule.unit)}`;
    throw new CostMistake(invalid(subject, expected, cost).message);
  }
  return amount;
}

/** A cost that has been checked and rounded up: one amount, or one for each unit. */
export type Amounts = number | ReadonlyMap<string, number>;

/** Throws unless `cost` suits all of a call's limits. */
export function readAmounts(cost: unknown, limits: readonly Priced[], subject: string): Amounts {
  const byUnit = isByUnit(cost) ? new Map<string, number>() : undefined;
  let amount = 0;
  for (let index = 0; index < limits.length; index++) {
    const own = limits[index];
    if (!own.rule.takesCost) continue;
    amount = amountOf(cost, own, limits, subject);
    byUnit?.set(own.rule.unit, amount);
  }
  return byUnit ?? amount;
}

export function amountInUnit(amounts: Amounts, unit: string): number {
  return typeof amounts === 'number' ? amounts : (amounts.get(unit) as number);
}

/** One amount of a cost, rounded up. */
export function amountFor(
  { rule, limit }: Priced,
  value: unknown,
  subject: string,
  isInRecord: boolean = true,
): number {
  const exact = unquote(value);
  const amount = isInRecord ? amountIn(rule.unit, exact, subject) : checkCost(exact, subject);
  if (
    rule.isWholeCurrency &&
    limit < SMALL_CURRENCY_LIMIT &&
    snapToWhole(exact as number) % 1 > 0
  ) {
    throw new CostMistake(
      `${subject} is ${show(exact)} ${rule.unit}, which would be charged as ${amount}. Count in ` +
        "micro-dollars: give the limit unit: 'microdollars', and multiply it and each cost by 1,000,000",
    );
  }
  return amount;
}

/** The unit is worded only for an error, since that takes longer than a whole decision. */
function amountIn(unit: string, amount: unknown, subject: string): number {
  return checkCost(amount, isCost(amount) ? subject : `${subject} in the unit ${show(unit)}`);
}

/** Throws unless a cost is well formed, whichever limits it may meet. */
export function checkCostForm(cost: unknown, subject: string): void {
  if (!isByUnit(cost)) checkCost(unquote(cost), subject);
  else if (Object.keys(cost).length === 0) throw invalid(subject, 'a record with a unit', cost);
  else for (const [unit, amount] of Object.entries(cost)) amountIn(unit, unquote(amount), subject);
}

/** Sets the cost of each claim. If it throws, no claim should be used. */
export function applyCost(
  claims: readonly (Priced & { cost: number })[],
  cost: unknown,
  subject: string,
): void {
  for (let index = 0; index < claims.length; index++) {
    claims[index].cost = amountOf(cost, claims[index], claims, subject);
  }
}

/** The sound amounts of a record by unit, rounded up. A bare amount names no unit, and has none. */
export function unitsOf(cost: unknown): Record<string, number> {
  const entries = isByUnit(cost) ? Object.entries(cost) : [];
  return Object.fromEntries(
    entries.flatMap(([unit, value]) => {
      const amount = unquote(value);
      return isCost(amount) ? [[unit, checkCost(amount, unit)]] : [];
    }),
  );
}
