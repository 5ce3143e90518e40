import { invalid, show } from '../core/bounds.js';
import { claimsOfKey, keyOn, keyText } from '../policy/caller-key.js';
import { CompiledPolicy } from '../policy/compiled-policy.js';
import { ruleWith } from '../policy/read-limit.js';
import { resolve } from '../policy/resolution.js';
import { type Rule, type RuleClaim, ruleOf } from '../policy/rule.js';
import { isRequest } from './call-options.js';
import type { ServiceTerms } from './service-terms.js';
import type { CallOrigin } from './telemetry/events.js';

/** The limits that a method acts on, where it admits no call. */
export interface Selection extends CallOrigin {
  claims: RuleClaim[];
  /** The caller's quotas that were left alone, as far as a bare key tells them. */
  sparedQuotas: RuleClaim[];
  /** The caller's keys on all the limits, whichever were selected. */
  keys: string[];
  skipsQuota?: boolean;
}

export async function select(
  terms: ServiceTerms,
  operation: 'read' | 'settle' | 'record' | 'credit' | 'block' | 'reset',
  caller: unknown,
  only: unknown,
): Promise<Selection> {
  const { items, place, policies, context } = terms;
  const { reader, enabled } = context;
  const request = enabled && isRequest(caller) ? await reader.requestOf(caller) : undefined;
  const key = keyText(caller) ?? undefined;
  const origin = { policies, key, request };
  if (!enabled) return { ...origin, claims: [], sparedQuotas: [], keys: [] };

  // These act on a key even if a `skip` exempts it, and leave alone what the caller does not own.
  const intervenes = operation === 'credit' || operation === 'block' || operation === 'reset';
  const isSpared = (rule: Rule): boolean =>
    intervenes &&
    only === undefined &&
    ((rule.key === 'global' && caller !== undefined) || (operation === 'reset' && !!rule.period));

  if (request) {
    // A settle is skipped where its reserve was.
    const steps = operation === 'settle' ? terms.steps : items;
    const {
      claims: all,
      faults,
      skipsQuota,
    } = await resolve(steps, request, { ignoresSkip: intervenes });
    for (const { error, isDryRun } of faults ?? []) if (!isDryRun) throw error;
    terms.prepare({ claims: [], view: request }, all);
    const chosen = among(all.map(ruleOf), only, place).filter((rule) => !isSpared(rule));
    const own = all.filter(({ rule }) => rule.key !== 'global');
    const claims = all.filter(({ rule }) => chosen.includes(rule));
    const sparedQuotas = own.filter(({ rule }) => isSpared(rule));
    return { ...origin, claims, sparedQuotas, skipsQuota, keys: own.map((claim) => claim.key) };
  }

  // This throws the error that says that a policy function needs a request.
  claimsOfKey(
    items.filter((item) => item instanceof CompiledPolicy),
    caller,
    reader,
  );
  // A bare key cannot get amounts from a function, and these two do without them.
  const needsAmounts = operation !== 'block' && operation !== 'reset';
  const rules = (items as Rule[]).map((rule) =>
    needsAmounts ? rule : ruleWith({ ...rule, amount: 0, burst: undefined }, rule),
  );
  const chosen = among(rules, only, place).filter((rule) => !isSpared(rule));
  const own = key ? rules.filter((rule) => rule.key !== 'global') : [];
  const kind = key ? (chosen[0] ?? own[0])?.key : 'global';
  const quotas = rules.filter(
    (rule) => isSpared(rule) && typeof rule.period === 'object' && rule.key === kind,
  );
  return {
    ...origin,
    claims: claimsOfKey(chosen, caller, reader),
    sparedQuotas: claimsOfKey(quotas, caller, reader),
    keys: own.map((rule) => keyOn(rule, key as string, reader)),
  };
}

/** The rules that `only` names. */
function among(rules: Rule[], only: unknown, place: string): Rule[] {
  if (only === undefined) return rules;
  if (!Array.isArray(only)) throw invalid('only', "a list of limits' names", only);
  const names = rules.map(({ name }) => name);
  for (const name of only as unknown[]) {
    if (names.includes(name as string)) continue;
    throw new TypeError(
      `${place} has no limit ${show(name)}. It has ${names.map(show).join(', ')}`,
    );
  }
  return rules.filter(({ name }) => only.includes(name));
}
