import { invalid } from '../core/bounds.js';
import type { MaybePromise } from '../core/maybe-promise.js';
import { keyText } from '../policy/caller-key.js';
import type { CompiledPolicy } from '../policy/compiled-policy.js';
import type { RateLimitRequest } from '../policy/request.js';
import { EVERYBODY } from '../policy/resolution.js';
import type { Rule } from '../policy/rule.js';
import { claimFor, type RuleClaim } from '../policy/rule-claim.js';

/** How the app's callers are understood. It is the same for the guard, so both reach one budget. */
export interface CallerReader {
  /** The request that a platform's request, a socket or `{ user }` stands for. */
  requestOf(caller: object): MaybePromise<RateLimitRequest>;
  /** An address as the guard would key it. Other text comes back as is. */
  addressKey(text: string): string;
  /** Whether a caller comes over a connection, even one whose address is no longer known. */
  isConnected(caller: object): boolean;
}

/** The claims of a caller that is a bare key, or is left out. No function is asked. */
export function claimsOfKey(
  policy: CompiledPolicy,
  rules: readonly Rule[],
  caller: unknown,
  reader: CallerReader,
): RuleClaim[] {
  const { place } = policy.scope;
  const text = keyText(caller);
  if (text === null) throw invalid('The caller', 'a string, a number or a request', caller);
  if (policy.choose) throw needsRequest(place, 'it is a function');

  const claims = new Array<RuleClaim>(rules.length);
  let keyedBy: Rule['key'] | undefined;
  for (let index = 0; index < rules.length; index++) {
    const rule = rules[index];
    if (typeof rule.amount !== 'number') throw needsRequest(place, 'a limit is a function');
    if (rule.key !== 'global') {
      if (text === undefined) throw new TypeError(`${place} needs a caller: a key or a request`);
      if ((keyedBy ??= rule.key) !== rule.key) throw needsRequest(place, 'its keys differ');
    }
    claims[index] = claimFor(rule, rule.budget, keyFor(rule, text ?? '', reader), rule.amount);
  }
  return claims;
}

/** The key under which a limit counts a caller that is a bare key. */
export function keyFor({ key }: Rule, caller: string, reader: CallerReader): string {
  if (key === 'global') return EVERYBODY;
  return key === 'ip' ? reader.addressKey(caller) : caller;
}

function needsRequest(place: string, reason: string): Error {
  return new TypeError(`${place} needs a request, such as @Req() or { user }, because ${reason}`);
}
