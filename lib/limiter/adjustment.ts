import { types } from 'node:util';
import { invalid } from '../core/bounds.js';
import { digest } from '../core/digest.js';
import {
  amountFor,
  amountOf,
  applyCost,
  checkCostForm,
  isByUnit,
  unitsOf,
} from '../policy/cost.js';
import { type Allowance, claimFor, type RuleClaim } from '../policy/rule.js';
import { isQuota, timeOf } from '../stores/holds/quota-claim.js';
import { isOptions, readOptions } from './call-options.js';
import type { Engine } from './engine.js';
import { select, type Selection } from './selection.js';
import type { ServiceTerms } from './service-terms.js';
import {
  applyTicket,
  chargeOfWork,
  isNothing,
  isRepeatedSettle,
  ownerOf,
  readId,
} from './work-id.js';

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
  const { cost, id, chargedAt, only, meta } = readOptions(options, operation);
  checkCostForm(cost, 'cost');
  const text = id === undefined ? id : readId(id);
  if (chargedAt !== undefined && !(types.isDate(chargedAt) && chargedAt.getTime() >= 0))
    throw invalid('chargedAt', 'a valid Date', chargedAt);
  const { engine, enabled, policies } = terms.context;
  if (!enabled) return true;

  const call = { ...(await select(terms, operation, caller, only)), meta };
  const priced = price(call.claims, cost);
  const owners = [...new Set(call.keys)].sort();
  if (owners.length === 0) owners.push(ownerOf(call));
  const claims = [...priced];
  if (priced.length === 0 && text) {
    const [keeper] = policies.forOption('id keeper', ID_KEEPER).rules;
    claims.push(claimFor(keeper, keeper as Allowance, owners[0]).another(0, 'final'));
  }
  const marker =
    text && digest(JSON.stringify([operation, call.policies.toSorted(), owners, text]));
  for (const claim of claims) claim.adjustment = { id: marker, chargedAt: chargedAt?.getTime() };

  return carryOut(engine, operation, claims, call, (answered) => {
    if (answered.length > 0 && answered.every(({ isRepeat }) => isRepeat)) return false;
    const amounts = unitsOf(cost);
    for (const claim of priced) amounts[claim.rule.unit] = claim.cost;
    if (operation === 'credit') for (const unit in amounts) amounts[unit] = 0 - amounts[unit];
    const kind = operation === 'credit' ? 'refund' : 'record';
    if (engine.reporter.wantsCharges && Object.keys(amounts).length > 0)
      engine.reporter.charged({ kind, id: marker, cost: amounts, time: timeOf(claims) }, call);
    return true;
  });
}

/** Settles the quotas of work that was reserved under an id. Returns false if it had been settled. */
export async function settleById(
  terms: ServiceTerms,
  caller: unknown,
  options: unknown,
): Promise<boolean> {
  if (options === undefined && isOptions(caller)) [caller, options] = [undefined, caller];
  const { cost, id, meta } = readOptions(options, 'settle');
  checkCostForm(cost, 'cost');
  const ticket = { id: readId(id), cancels: isNothing(cost) };
  const { engine, enabled } = terms.context;
  if (!enabled) return true;

  const call = { ...(await select(terms, 'settle', caller, undefined)), meta };
  applyCost(call.claims, cost, 'cost');
  applyTicket(terms, call.claims, ticket, call.skipsQuota);
  const claims = call.claims.filter(isQuota);
  if (ticket.cancels) for (const claim of claims) claim.cost = 0;

  return carryOut(engine, 'record', claims, call, () => {
    const isRepeat = isRepeatedSettle(claims);
    const amounts = unitsOf(cost);
    for (const claim of call.claims)
      if (claim.rule.takesCost) amounts[claim.rule.unit] = claim.cost;
    const hasCost = (isRepeat || !ticket.cancels) && Object.keys(amounts).length > 0;
    if (engine.reporter.wantsCharges && hasCost)
      engine.reporter.charged(
        { kind: 'call', ...chargeOfWork(ticket.id, claims, amounts, call) },
        call,
      );
    return !isRepeat;
  });
}

/**
 * Runs an operation that needs the store, and tells of it.
 *
 * @param emitCharge Gives the result, which is false for a repeat.
 */
async function carryOut(
  engine: Engine,
  operation: 'record' | 'credit',
  claims: readonly RuleClaim[],
  call: Selection,
  emitCharge: (answered: readonly RuleClaim[]) => boolean,
): Promise<boolean> {
  const announce = async (answered: readonly RuleClaim[]): Promise<boolean> => {
    const isFirst = emitCharge(answered);
    for (const claim of operation === 'record' ? answered : [])
      await engine.alerts.check(claim, call);
    return isFirst;
  };
  try {
    await engine.run(operation, claims);
  } catch (error) {
    // One with an id may turn out to have taken effect. Its repeat will then be told as one.
    void lateAnswers(claims).then((answered) => {
      if (answered.length > 0) void engine.correct('Settling', () => announce(answered));
    });
    throw error;
  }
  return announce(claims);
}

/** The claims on quotas that the store turns out to have taken, with its answers. */
async function lateAnswers(claims: readonly RuleClaim[]): Promise<RuleClaim[]> {
  const quotas = claims.filter(isQuota);
  const answers = await Promise.all(quotas.map(async ({ late }) => late));
  return quotas.filter((claim, index) => {
    const answer = answers[index];
    if (answer) claim.takeAnswer(answer);
    return answer !== undefined;
  });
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
