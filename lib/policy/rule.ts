import { MAX_LIMIT } from '../core/bounds.js';
import type { Calendar, PeriodUnit } from '../core/calendar.js';
import { type Budget, Claim, type ClaimRule, type OutagePolicy } from '../stores/claim.js';
import { QuotaClaim } from '../stores/holds/quota-claim.js';
import type { LimitKey, WindowLimit } from './limit.js';
import type { FromRequest } from './request.js';

/** Where limits were written, which gives them their identity and their defaults. */
export interface Scope {
  /** Tells its budgets from every other policy's, in every process. */
  id: string;
  /** How messages point to it. */
  place: string;
  /** The policy's name in events and metrics. */
  label: string;
  /** Starts the default names of its limits. */
  namePrefix?: string;
  defaultUnit: 'tokens' | 'requests';
  dryRun: boolean;
  onStoreError: OutagePolicy;
  /** Why a quota would not last here. Absent if it would. */
  quotaObstacle: string | undefined;
}

/** What a limit counts. Addresses are kept apart, so they never collide with somebody's key. */
export interface Budgets {
  readonly byKey: Budget;
  /** For callers that have no key. */
  readonly byAddress: Budget;
}

/** The fields of a limit that may be functions of the request, in the order that they are asked. */
export const QUESTIONS = ['skip', 'key', 'amount', 'burst', 'period'] as const;

/** A limit that has been checked, with everything worked out that no request can change. */
export interface Rule extends ClaimRule {
  readonly scope: Scope;
  readonly name: string;
  /** `'concurrency'` for a concurrency limit. */
  readonly unit: string;
  readonly holdsSlots: boolean;
  /** Whether a request's cost applies. If not, each request counts 1. */
  readonly takesCost: boolean;
  /** Whether its unit is so large a sum of money that rounding a cost up would be a wrong bill. */
  readonly isWholeCurrency: boolean;
  readonly count: 'all' | 'failures' | 'successes';
  readonly blockMs: number;
  /** A quota has a pair for each length of period. */
  readonly budgets: Budgets | Readonly<Record<PeriodUnit, Budgets>>;

  readonly skip: FromRequest<unknown> | undefined;
  readonly key: LimitKey;
  readonly amount: number | FromRequest<unknown>;
  readonly burst: number | FromRequest<unknown> | undefined;
  /** Present for a quota. */
  readonly period: Calendar | FromRequest<unknown> | undefined;
  readonly alertAt: readonly number[] | undefined;
  readonly isFailure: WindowLimit['isFailure'];
  /** Whether any of the {@link QUESTIONS} is a function. */
  readonly asks: boolean;
}

export type RuleClaim = Claim<Rule>;

/** How much a rule allows one request, once its functions have been asked. */
export interface Allowance {
  amount: number;
  burst: number | undefined;
  period: Calendar | undefined;
}

export const takesCost = ({ rule }: { rule: Rule }): boolean => rule.takesCost;

export const ruleOf = ({ rule }: RuleClaim): Rule => rule;

/** Whether a charge is corrected when its request ends. */
export function needsOutcome({ holdsSlots, count }: Rule): boolean {
  return holdsSlots || count !== 'all';
}

export function budgetsOf({ budgets }: Rule, period: Calendar | undefined): Budgets {
  return period ? (budgets as Record<PeriodUnit, Budgets>)[period.every] : (budgets as Budgets);
}

/** A claim for one request, to be spent for good. */
export function claimFor(
  rule: Rule,
  { amount, burst, period }: Allowance,
  key: string,
  isAddress: boolean = false,
): RuleClaim {
  const { byKey, byAddress } = budgetsOf(rule, period);
  // A limit of 0 admits nothing and `Infinity` all, whatever the burst.
  const capacity = burst === undefined || amount === 0 || amount === Infinity ? amount : burst;
  const budget = isAddress ? byAddress : byKey;
  const claim = period
    ? new QuotaClaim(rule, budget, key, capacity, period)
    : new Claim(rule, budget, key, capacity);
  if (burst !== undefined) claim.rate = Math.min(amount, MAX_LIMIT);
  claim.blockMs = rule.blockMs;
  return claim;
}
