import { invalid } from '../core/bounds.js';
import { adopt, andThen, type MaybePromise } from '../core/maybe-promise.js';
import { keyText } from '../policy/caller-key.js';
import { checkNames, type CompiledPolicy } from '../policy/compiled-policy.js';
import { type FromRequest, type RateLimitRequest, UNKNOWN_ADDRESS } from '../policy/request.js';
import { EVERYBODY, Resolution } from '../policy/resolution.js';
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

export interface CallerClaims {
  claims: RuleClaim[];
  request(): RateLimitRequest;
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
    let key = EVERYBODY;
    if (rule.key !== 'global') {
      if (text === undefined) throw new TypeError(`${place} needs a caller: a key or a request`);
      if ((keyedBy ??= rule.key) !== rule.key) throw needsRequest(place, 'its keys differ');
      key = rule.key === 'ip' ? reader.addressKey(text) : text;
    }
    claims[index] = claimFor(rule, rule.budget, key, rule.amount);
  }
  return claims;
}

/** The claims of a caller that is a request. `skip` is the module's, or `false` to ask none. */
export function claimsOfRequest(
  policy: CompiledPolicy,
  caller: object,
  reader: CallerReader,
  skip: FromRequest<unknown> | undefined | false,
): MaybePromise<CallerClaims> {
  const { place } = policy.scope;
  if (Array.isArray(caller) || caller instanceof Promise) {
    throw invalid('The caller', 'a string, a number or a request', caller.constructor.name);
  }
  return andThen(reader.requestOf(caller), (request) =>
    andThen(skip ? adopt(skip(request)) : false, (isSkipped) => {
      const resolution = new Resolution(request, { ignoresSkip: skip === false });
      return andThen(resolution.add(isSkipped ? [] : [policy]), () => {
        const { claims, fault } = resolution;
        if (fault) throw fault.error;
        if (policy.choose)
          checkNames(
            claims.map(({ rule }) => rule),
            place,
          );
        if (claims.some(lacksAddress) && !reader.isConnected(caller)) {
          throw new TypeError(
            `${place} finds neither its key nor an address in the caller. Pass the request, or a key`,
          );
        }
        return { claims, request: () => request };
      });
    }),
  );
}

function lacksAddress({ rule, budget, key }: RuleClaim): boolean {
  return key === UNKNOWN_ADDRESS && (rule.key === 'ip' || budget === rule.addressBudget);
}

function needsRequest(place: string, reason: string): Error {
  return new TypeError(`${place} needs a request, such as @Req() or { user }, because ${reason}`);
}
