import { invalid } from '../core/bounds.js';
import { digest } from '../core/digest.js';
import { readDuration } from '../core/loose-input.js';
import { idOfUser, keyText } from '../policy/caller-key.js';
import { CompiledPolicy } from '../policy/compiled-policy.js';
import { isByUnit, unitsOf } from '../policy/cost.js';
import type { Rule, RuleClaim } from '../policy/rule.js';
import { GLOBAL_KEY } from '../stores/claim.js';
import { isQuota, type QuotaClaim, type TicketTerms, timeOf } from '../stores/holds/quota-claim.js';
import { ID_WINDOW_MS } from '../stores/holds/ticket.js';
import type { CallOrigin } from './telemetry/events.js';
import type { Terms } from './terms.js';

/** An id that came out empty would turn each retry into a second charge. */
export function readId(id: unknown): string {
  const text = keyText(id);
  if (typeof text === 'string') return text;
  throw invalid('id', 'a string or a number', id);
}

/** Reads the options of a `reserve`. Returns undefined for one that has no id. */
export function readTicket(options: Record<string, unknown>): TicketTerms | undefined {
  const { id, holdFor } = options;
  if (holdFor === undefined) {
    if (id === undefined) return undefined;
    throw new TypeError("id needs holdFor, such as '2h': how long the hold waits for its settle");
  }
  if (id === undefined) throw new TypeError('holdFor needs an id, by which the hold is settled');
  const holdForMs = readDuration(holdFor, 'holdFor');
  if (holdForMs > ID_WINDOW_MS) throw invalid('holdFor', "at most '7d'", holdFor);
  return { id: readId(id), holdForMs };
}

/** Puts an id on the quotas among a call's claims. A caller who is exempt from them is no mistake. */
export function applyTicket(
  terms: Terms,
  claims: readonly RuleClaim[],
  ticket: TicketTerms,
  skipsQuota: boolean | undefined,
): void {
  const quotas = claims.filter(isQuota);
  for (const claim of quotas) claim.ticket = ticket;
  const mayBeExempt = terms.items.some((item) =>
    item instanceof CompiledPolicy ? claims.length === 0 : item.period,
  );
  if (quotas.length > 0 || skipsQuota || mayBeExempt) return;
  throw new TypeError(`${terms.place} has no quota, and only a quota can hold a cost under an id`);
}

/** Whether a cost is 0 in every unit, which for an id is a cancel. */
export function isNothing(cost: unknown): boolean {
  return !Object.values(unitsOf(isByUnit(cost) ? cost : { cost })).some(Boolean);
}

/** Whether the answers to a settle by id say that it had been settled before. */
export function isRepeatedSettle(settles: readonly QuotaClaim<Rule>[]): boolean {
  return ranked(settles).at(0)?.isRepeat ?? false;
}

/**
 * What `charges$` is told of work that has an id: the same in every process, and for each repeat.
 * Ledgers keep the `id`, so the way that it is made must never change.
 */
export function chargeOfWork(
  id: string,
  settles: readonly QuotaClaim<Rule>[],
  given: Record<string, number>,
  call: CallOrigin,
): { id: string; time: number | undefined; cost: Record<string, number> } {
  const quotas = ranked(settles);
  const lead = quotas.at(0);
  const cost = { ...given };
  for (const { rule, isRepeat, amount } of lead?.isRepeat ? quotas.toReversed() : []) {
    // A dry run that would have refused the work has counted nothing.
    if (rule.takesCost && isRepeat && (amount > 0 || !rule.dryRun)) cost[rule.unit] = amount;
  }
  const owner = lead
    ? [lead.rule.scope.id, lead.key]
    : [...call.policies.toSorted(), ownerOf(call)];
  return { id: digest(JSON.stringify(['call', owner, id])), time: lead && timeOf([lead]), cost };
}

/**
 * The first speaks for the work. Dry runs and global quotas come last, so that adding one changes no
 * charge, and so that one caller's id says nothing about another's.
 */
function ranked(quotas: readonly QuotaClaim<Rule>[]): QuotaClaim<Rule>[] {
  const rankOf = ({ dryRun, key, scope }: Rule): string =>
    `${Number(dryRun)} ${Number(key === 'global')} ${scope.id}`;
  return quotas.toSorted(({ rule: a }, { rule: b }) =>
    rankOf(a) < rankOf(b) ? -1 : Number(rankOf(a) > rankOf(b)),
  );
}

/** Whom an id belongs to where no limit has a key for the caller. */
export function ownerOf({ key, request }: CallOrigin): string {
  return key ?? idOfUser(request?.user) ?? GLOBAL_KEY;
}
