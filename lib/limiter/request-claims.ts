import { invalid } from '../core/bounds.js';
import { adopt, type MaybePromise } from '../core/maybe-promise.js';
import { checkNames, type CompiledPolicy } from '../policy/compiled-policy.js';
import { type FromRequest, type RateLimitRequest, UNKNOWN_ADDRESS } from '../policy/request.js';
import { Resolution } from '../policy/resolution.js';
import { type RuleClaim, ruleOf } from '../policy/rule-claim.js';
import type { CallerReader } from './caller-claims.js';

/** The claims of a call in code whose caller is a request. */
export class RequestClaims {
  claims: RuleClaim[] = [];
  private view: RateLimitRequest | undefined;

  /** @param skip The module's, or `false` to ask no `skip` at all. */
  constructor(
    private readonly policy: CompiledPolicy,
    private readonly caller: object,
    private readonly reader: CallerReader,
    private readonly skip: FromRequest<unknown> | undefined | false,
  ) {
    if (Array.isArray(caller) || caller instanceof Promise) {
      throw invalid('The caller', 'a string, a number or a request', caller.constructor.name);
    }
  }

  /** Fills in `claims`. */
  resolve(): MaybePromise<void> {
    const view = this.reader.requestOf(this.caller);
    return view instanceof Promise ? view.then(this.askSkip.bind(this)) : this.askSkip(view);
  }

  request(): RateLimitRequest {
    return this.view as RateLimitRequest;
  }

  private askSkip(view: RateLimitRequest): MaybePromise<void> {
    this.view = view;
    const { skip } = this;
    const answer = skip ? adopt(skip(view)) : false;
    return answer instanceof Promise
      ? answer.then(this.addUnless.bind(this))
      : this.addUnless(answer);
  }

  private addUnless(isSkipped: unknown): MaybePromise<void> {
    if (isSkipped) return;
    const resolution = new Resolution(this.request(), { ignoresSkip: this.skip === false });
    const asking = resolution.add([this.policy]);
    return asking ? asking.then(this.check.bind(this, resolution)) : this.check(resolution);
  }

  private check({ claims, fault }: Resolution): void {
    const { place } = this.policy.scope;
    if (fault) throw fault.error;
    if (this.policy.choose && claims.length > 1) checkNames(claims.map(ruleOf), place);
    if (claims.some(lacksAddress) && !this.reader.isConnected(this.caller)) {
      throw new TypeError(
        `${place} finds neither its key nor an address in the caller. Pass the request, or a key`,
      );
    }
    this.claims = claims;
  }
}

function lacksAddress({ rule, budget, key }: RuleClaim): boolean {
  return (rule.key === 'ip' || budget === rule.addressBudget) && key === UNKNOWN_ADDRESS;
}
