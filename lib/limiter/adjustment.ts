import { types } from 'node:util';
import { invalid } from '../core/bounds.js';
import { digest } from '../core/digest.js';
import { idOfUser, keyText } from '../policy/caller-key.js';
import { amountFor, amountOf, checkCostForm, isByUnit, unitsOf } from '../policy/cost.js';
import { type Allowance, claimFor, type RuleClaim } from '../policy/rule.js';
import { GLOBAL_KEY } from '../stores/claim.js';
import { isOptions, readOptions } from './call-options.js';
import { select } from './selection.js';
import type { ServiceTerms } from './service-terms.js';

/** Counts nothing. Where no limit takes a cost, a claim on it still has the store remember the id. */
const ID_KEEPER = { limit: 0, window: '1ms' };

/** A correction by hand, `recordUsage` or `refund`. Returns false if its id had been used. */
export async function adjust(
  terms: ServiceTerms,
  operation: 'record' | 'credit',
  caller: unknown,
  options: unknown,
): Promise<boolean> {
  if (options === undefined && isOptions(caller)) [caller, options] = [undefined, caller];
  const { cost, id, chargedAt, only } = readOptions(options, operation);
  checkCostForm(cost, 'cost');
  const text = keyText(id);
  // An id that came out empty would turn each retry into a second correction.
  if (id !== undefined && typeof text !== 'string') throw invalid('id', 'a string or a number', id);
  if (chargedAt !== undefined && !(types.isDate(chargedAt) && chargedAt.getTime() >= 0))
    throw invalid('chargedAt', 'a valid Date', chargedAt);
  const { engine, enabled, policies } = terms.context;
  if (!enabled) return true;

  const call = await select(terms, operation, caller, only);
  const priced = price(call.claims, cost);
  const owners = [...new Set(call.keys)].sort();
  if (owners.length === 0) owners.push(call.key ?? idOfUser(call.request?.user) ?? GLOBAL_KEY);
  const claims = [...priced];
  if (priced.length === 0 && text) {
    const [keeper] = policies.forOption('id keeper', ID_KEEPER).rules;
    claims.push(claimFor(keeper, keeper as Allowance, owners[0]).another(0, 'final'));
  }
  const marker =
    text && digest(JSON.stringify([operation, call.policies.toSorted(), owners, text]));
  for (const claim of claims)
    claim.adjustment = { id: marker ?? undefined, chargedAt: chargedAt?.getTime() };

  await engine.run(operation, claims);
  if (claims.length > 0 && claims.every(({ isRepeat }) => isRepeat)) return false;
  if (engine.reporter.wantsCharges) {
    const amounts = unitsOf(cost);
    for (const claim of priced) amounts[claim.rule.unit] = claim.cost;
    if (operation === 'credit') for (const unit in amounts) amounts[unit] = 0 - amounts[unit];
    if (Object.keys(amounts).length > 0) engine.reporter.charged(amounts, false, call);
  }
  for (const claim of operation === 'record' ? claims : []) await engine.alerts.check(claim, call);
  return true;
}

/** The claims that the cost has an amount for, with that amount. */
function price(claims: readonly RuleClaim[], cost: unknown): RuleClaim[] {
  const priced = claims.filter(({ rule }) =>
    isByUnit(cost) ? !rule.holdsSlots && Object.hasOwn(cost, rule.unit) : rule.takesCost,
  );
  for (const claim of priced) {
    claim.cost = isByUnit(cost)
      ? amountFor(claim, cost[claim.rule.unit], 'cost')
      : amountOf(cost, claim, priced, 'cost');
  }
  return priced;
}
