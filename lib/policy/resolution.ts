import { MAX_LIMIT } from '../core/bounds.js';
import { readWhole } from '../core/loose-input.js';
import type { MaybePromise } from '../core/maybe-promise.js';
import { keyFromFunction, keyOfUser } from './caller-key.js';
import { CompiledPolicy } from './compiled-policy.js';
import { EarlyRequest, LATER } from './early-request.js';
import type { RateLimitRequest } from './request.js';
import type { Rule } from './rule.js';
import { claimFor, type RuleClaim } from './rule-claim.js';

/** The key of a `'global'` limit. */
export const EVERYBODY = '';

export type Resolvable = CompiledPolicy | Rule;

/**
 * Whether a limit waits for the app's guards whatever the request: strangers must neither drain a
 * budget nor hold a slot, and no cost function may run for them.
 */
export function isAlwaysLate(rule: Rule, hasCost: boolean): boolean {
  return (
    rule.key === 'user' ||
    rule.budget.holdsSlots ||
    rule.count === 'successes' ||
    (rule.takesCost && hasCost) ||
    (rule.key === 'global' && rule.count !== 'failures')
  );
}

export interface Fault {
  error: unknown;
  /** Whether it concerns no limit that is enforced. */
  isDryRun: boolean;
}

export interface ResolutionOptions {
  /** Whether the handler has a `@TokenCost`. */
  readonly hasCost?: boolean;
  /** For `reset` and `block`, which act on a key whether or not a request of its would count. */
  readonly ignoresSkip?: boolean;
}

/**
 * Works out the claims of one request. Given an {@link EarlyRequest}, it sets aside the limits
 * that have to wait for the app's guards. It is synchronous unless a user's function is not.
 * It goes on in bound methods, since a closure would cost the rules that ask nothing too.
 */
export class Resolution {
  readonly claims: RuleClaim[] = [];
  /** What has to wait for the guards. */
  late: Resolvable[] | undefined;
  /** The limits whose `skip` has to be asked again after the guards. */
  undecided: Rule[] | undefined;
  /** What a function threw. The other limits are still resolved, so the attempt can be counted. */
  fault: Fault | undefined;

  private readonly isEarly: boolean;

  constructor(
    private readonly request: RateLimitRequest,
    private readonly options: ResolutionOptions,
  ) {
    this.isEarly = request instanceof EarlyRequest;
  }

  add(items: readonly Resolvable[], from: number = 0): MaybePromise<void> {
    for (let index = from; index < items.length; index++) {
      const item = items[index];
      try {
        const asking = item instanceof CompiledPolicy ? this.addPolicy(item) : this.addRule(item);
        if (asking) return this.resumeAfter(asking, items, index);
      } catch (error) {
        this.noteFault(item, error);
      }
    }
  }

  private async resumeAfter(
    asking: Promise<void>,
    items: readonly Resolvable[],
    index: number,
  ): Promise<void> {
    await asking.catch((error: unknown) => this.noteFault(items[index], error));
    await this.add(items, index + 1);
  }

  private noteFault(item: Resolvable, error: unknown): void {
    const isDryRun = item instanceof CompiledPolicy ? item.scope.dryRun : item.dryRun;
    if (!this.fault || this.fault.isDryRun) this.fault = { error, isDryRun };
  }

  private addPolicy(policy: CompiledPolicy): MaybePromise<void> {
    if (!policy.choose) return this.add(policy.rules);
    const answer = EarlyRequest.ask(policy.choose, this.request);
    if (answer instanceof Promise) return answer.then(this.addChosen.bind(this, policy));
    return this.addChosen(policy, answer);
  }

  private addChosen(policy: CompiledPolicy, chosen: unknown): MaybePromise<void> {
    return chosen === LATER ? this.postpone(policy) : this.add(policy.rulesFor(chosen));
  }

  private addRule(rule: Rule): MaybePromise<void> {
    if (this.isEarly && isAlwaysLate(rule, this.options.hasCost === true)) {
      return this.postpone(rule);
    }
    if (!rule.skip || this.options.ignoresSkip) return this.addKeyed(rule);
    const answer = EarlyRequest.ask(rule.skip, this.request);
    if (answer instanceof Promise) return answer.then(this.addUnlessSkipped.bind(this, rule));
    return this.addUnlessSkipped(rule, answer);
  }

  private addUnlessSkipped(rule: Rule, isSkipped: unknown): MaybePromise<void> {
    if (isSkipped === LATER) (this.undecided ??= []).push(rule);
    else if (isSkipped) return;
    return this.addKeyed(rule);
  }

  private addKeyed(rule: Rule): MaybePromise<void> {
    const { request } = this;
    const { key } = rule;
    if (key === 'ip') return this.addClaim(rule, request.ip);
    if (key === 'global') return this.addClaim(rule, EVERYBODY);
    if (key === 'user') return this.addClaim(rule, keyOfUser(request.user, rule));
    const answer = EarlyRequest.ask(key, request);
    if (answer instanceof Promise) return answer.then(this.addWithKey.bind(this, rule));
    return this.addWithKey(rule, answer);
  }

  private addWithKey(rule: Rule, answer: unknown): MaybePromise<void> {
    if (answer === LATER) return this.postpone(rule);
    const text = keyFromFunction(answer, rule);
    // Failures happen in the guards, so leaving out the key must not put their count off.
    const mayGetKey = text === undefined && this.isEarly && rule.count !== 'failures';
    return mayGetKey ? this.postpone(rule) : this.addClaim(rule, text);
  }

  private addClaim(rule: Rule, key: string | undefined): MaybePromise<void> {
    const { amount } = rule;
    if (typeof amount === 'number') return this.push(rule, key, amount);
    const answer = EarlyRequest.ask(amount, this.request);
    if (answer instanceof Promise) return answer.then(this.addWithAmount.bind(this, rule, key));
    return this.addWithAmount(rule, key, answer);
  }

  private addWithAmount(rule: Rule, key: string | undefined, answer: unknown): void {
    if (answer === LATER) return this.postpone(rule);
    const subject = `${rule.scope.place}: the result of the limit function`;
    this.push(rule, key, readWhole(answer, 0, MAX_LIMIT, subject));
  }

  private push(rule: Rule, key: string | undefined, limit: number): void {
    const budget = key === undefined ? rule.addressBudget : rule.budget;
    this.claims.push(claimFor(rule, budget, key ?? this.request.ip, limit));
  }

  private postpone(item: Resolvable): void {
    (this.late ??= []).push(item);
  }
}
