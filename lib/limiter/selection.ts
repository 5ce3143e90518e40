import { invalid, show } from '../core/bounds.js';
import { type AddressKeyer, claimsOfKey, keyOn } from '../policy/bare-key.js';
import { keyText } from '../policy/caller-key.js';
import { CompiledPolicy, type Resolvable } from '../policy/compiled-policy.js';
import { ruleWith } from '../policy/read-limit.js';
import type { RateLimitRequest } from '../policy/request.js';
import { resolve } from '../policy/resolution.js';
import type { Rule, RuleClaim } from '../policy/rule.js';
import type { ServiceTerms } from './service-terms.js';

/** Which of a caller's limits a method of the limiter acts on, where it admits no call. */
export interface Selector {
  /** Whether it acts on a key that a limit's `skip` exempts. */
  readonly ignoresSkip: boolean;
  /** Whether it needs the amounts, which a bare key cannot get from a function. */
  readonly needsAmounts: boolean;
  /** The limits that it leaves alone unless `only` names them. */
  spares?(rule: Rule, hasCaller: boolean): boolean;
}

export interface Selection {
  claims: RuleClaim[];
  /** The caller's quotas that were left alone, as far as a bare key tells them. */
  sparedQuotas: RuleClaim[];
  /** The caller's keys on all the limits, whichever were selected. */
  keys: string[];
}

export function selectForKey(
  { items, place }: ServiceTerms,
  key: unknown,
  only: unknown,
  selector: Selector,
  addresses: AddressKeyer,
): Selection {
  // A policy function is kept, for the error that says that it needs a request.
  const named = items.some(isFunction)
    ? items
    : among(items as Rule[], (rule) => rule, only, place);
  const isSpared = (item: Resolvable): item is Rule =>
    only === undefined && !isFunction(item) && selector.spares?.(item, key !== undefined) === true;
  const claimsOf = (chosen: readonly Resolvable[]): RuleClaim[] =>
    claimsOfKey(selector.needsAmounts ? chosen : chosen.map(withoutAmounts), key, addresses);
  const claims = claimsOf(named.filter((item) => !isSpared(item)));

  const text = keyText(key);
  const own = text ? (items as Rule[]).filter(isPerCaller) : [];
  const kind = text ? (claims[0]?.rule ?? own[0])?.key : 'global';
  const quotas = named
    .filter(isSpared)
    .filter((rule) => typeof rule.period === 'object' && rule.key === kind);
  const keys = own.map((rule) => keyOn(rule, text ?? '', addresses));
  return { claims, sparedQuotas: claimsOf(quotas), keys: inOrder(keys) };
}

export async function selectForRequest(
  terms: ServiceTerms,
  request: RateLimitRequest,
  only: unknown,
  selector: Selector,
): Promise<Selection> {
  const { claims: all, faults } = await resolve(terms.items, request, selector);
  for (const { error, isDryRun } of faults ?? []) if (!isDryRun) throw error;
  terms.prepare({ view: request }, all);
  const named = among(all, ({ rule }) => rule, only, terms.place);
  const isSpared = ({ rule }: RuleClaim): boolean =>
    only === undefined && selector.spares?.(rule, true) === true;
  const own = all.filter(({ rule }) => isPerCaller(rule));
  return {
    claims: named.filter((claim) => !isSpared(claim)),
    sparedQuotas: own.filter(isSpared),
    keys: inOrder(own.map(({ key }) => key)),
  };
}

function isFunction(item: Resolvable): item is CompiledPolicy {
  return item instanceof CompiledPolicy;
}

function withoutAmounts(item: Resolvable): Resolvable {
  return isFunction(item) ? item : ruleWith({ ...item, amount: 0, burst: undefined }, item);
}

function isPerCaller({ key }: Rule): boolean {
  return key !== 'global';
}

function inOrder(keys: string[]): string[] {
  return [...new Set(keys)].sort();
}

/** The items whose limits `only` names. */
function among<T>(
  items: readonly T[],
  ruleOf: (item: T) => Rule,
  only: unknown,
  place: string,
): readonly T[] {
  if (only === undefined) return items;
  if (!Array.isArray(only)) throw invalid('only', "a list of limits' names", only);
  const names = items.map((item) => ruleOf(item).name);
  for (const name of only as unknown[]) {
    if (names.includes(name as string)) continue;
    throw new TypeError(
      `${place} has no limit ${show(name)}. It has ${names.map(show).join(', ')}`,
    );
  }
  return items.filter((item) => only.includes(ruleOf(item).name));
}
