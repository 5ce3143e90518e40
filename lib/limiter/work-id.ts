import { invalid } from '../core/bounds.js';
import { digest } from '../core/digest.js';
import { readDuration } from '../core/loose-input.js';
import { idOfUser, keyText } from '../policy/caller-key.js';
import { CompiledPolicy } from '../policy/compiled-policy.js';
import { isByUnit, unitsOf } from '../policy/cost.js';
import type { RuleClaim } from '../policy/rule.js';
import { GLOBAL_KEY } from '../stores/claim.js';
import { isQuota, type TicketTerms } from '../stores/holds/quota-claim.js';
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

/** Puts an id on the quotas among a call's claims. A quota that is skipped for this caller is no mistake. */
export function applyTicket(terms: Terms, claims: readonly RuleClaim[], ticket: TicketTerms): void {
  const quotas = claims.filter(isQuota);
  for (const claim of quotas) claim.ticket = ticket;
  const mayBeSkipped = terms.items.some((item) =>
    item instanceof CompiledPolicy ? claims.length === 0 : item.period,
  );
  if (quotas.length > 0 || mayBeSkipped) return;
  throw new TypeError(`${terms.place} has no quota, and only a quota can hold a cost under an id`);
}

/** Whether a cost is 0 in every unit, which for an id is a cancel. */
export function isNothing(cost: unknown): boolean {
  return !Object.values(unitsOf(isByUnit(cost) ? cost : { cost })).some(Boolean);
}

/** The id of its charge, which is the same in every process. Ledgers keep it, so it must never change. */
export function chargeIdOf(id: string, claims: readonly RuleClaim[], call: CallOrigin): string {
  const quotas = claims.filter(isQuota);
  const owners = quotas.map(({ rule, key }) => JSON.stringify([rule.scope.id, key]));
  if (quotas.length === 0) owners.push(...call.policies, ownerOf(call));
  return digest(JSON.stringify(['call', [...new Set(owners)].sort(), id]));
}

/** Whom an id belongs to where no limit has a key for the caller. */
export function ownerOf({ key, request }: CallOrigin): string {
  return key ?? idOfUser(request?.user) ?? GLOBAL_KEY;
}
