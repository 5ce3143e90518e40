import { invalid } from '../core/bounds.js';
import { GLOBAL_KEY } from '../stores/claim.js';
import { keyText } from './caller-key.js';
import { CompiledPolicy, type Resolvable } from './compiled-policy.js';
import { type Allowance, claimFor, type Rule, type RuleClaim } from './rule.js';

export interface AddressKeyer {
  /** An address as the guard would key it. Other text comes back as is. */
  addressKey(text: string): string;
}

/** The claims of a caller that is a bare key, or is left out. No function is asked. */
export function claimsOfKey(
  items: readonly Resolvable[],
  caller: unknown,
  addresses: AddressKeyer,
): RuleClaim[] {
  const text = keyText(caller);
  if (text === null) throw invalid('The caller', 'a string, a number or a request', caller);
  if (items.length === 1) return [claimOfKey(items[0], text, addresses)];
  return claimsOfSeveral(items, text, addresses);
}

/** What a bare key stands for on a limit. */
export function keyOn({ key }: Rule, text: string, addresses: AddressKeyer): string {
  return key === 'global' ? GLOBAL_KEY : key === 'ip' ? addresses.addressKey(text) : text;
}

function claimsOfSeveral(
  items: readonly Resolvable[],
  text: string | undefined,
  addresses: AddressKeyer,
): RuleClaim[] {
  const claims = items.map((item) => claimOfKey(item, text, addresses));
  let keyedBy: Rule['key'] | undefined;
  for (const { rule } of claims) {
    if (rule.key !== 'global' && (keyedBy ??= rule.key) !== rule.key)
      throw needsRequest(rule, 'its keys differ');
  }
  return claims;
}

function claimOfKey(
  rule: Resolvable,
  text: string | undefined,
  addresses: AddressKeyer,
): RuleClaim {
  if (rule instanceof CompiledPolicy) throw needsRequest(rule, 'it is a function');
  if (rule.asks) checkConstant(rule);
  if (text === undefined && rule.key !== 'global')
    throw new TypeError(`${rule.scope.place} needs a caller: a key or a request`);
  return claimFor(rule, rule as Allowance, keyOn(rule, text ?? '', addresses));
}

function checkConstant(rule: Rule): void {
  if (typeof rule.period === 'function') throw needsRequest(rule, 'a period is a function');
  if (typeof rule.amount === 'function' || typeof rule.burst === 'function') {
    throw needsRequest(rule, 'a limit is a function');
  }
}

function needsRequest({ scope }: Resolvable, reason: string): Error {
  return new TypeError(
    `${scope.place} needs a request, such as @Req() or { user }, because ${reason}`,
  );
}
