import type { CompiledPolicy } from '../policy/compiled-policy.js';
import { applyGivenCost } from '../policy/cost.js';
import type { Rule } from '../policy/rule.js';
import { claimFor } from '../policy/rule-claim.js';
import type { ImmediateStore } from '../stores/store.js';
import { type ConsumeOptions, readCall } from './call-options.js';
import { keyFor } from './caller-claims.js';
import { type Decision, decisionOfOne } from './decision.js';
import type { LimiterContext } from './policy-desk.js';

/**
 * The short way to the store for the most common call in code: one limit, a key, and memory. It takes
 * the steps of a `PolicyDesk` without their lists, which are a sixth of the time of such a call.
 */
export class LoneLimit {
  private constructor(
    private readonly rule: Rule,
    private readonly limit: number,
    private readonly store: ImmediateStore,
    private readonly context: LimiterContext,
  ) {}

  static of({ rules }: CompiledPolicy, context: LimiterContext): LoneLimit | undefined {
    const store = context.engine.immediateStore;
    if (!store || !context.enabled || rules.length !== 1) return undefined;
    const [rule] = rules;
    const isSimple = typeof rule.amount === 'number' && !rule.budget.holdsSlots;
    return isSimple ? new LoneLimit(rule, rule.amount, store, context) : undefined;
  }

  /** Whether a call neither waits nor has to be reported. */
  serves(caller: unknown, options: ConsumeOptions | undefined): caller is string {
    return (
      typeof caller === 'string' &&
      caller !== '' &&
      options?.maxWait === undefined &&
      !this.context.engine.reporter.isWatched
    );
  }

  consume(caller: string, options: ConsumeOptions | undefined): Decision {
    const { rule } = this;
    const claim = claimFor(
      rule,
      rule.budget,
      keyFor(rule, caller, this.context.reader),
      this.limit,
    );
    const cost = options === undefined ? undefined : readCall('consume', options).cost;
    if (cost !== undefined) applyGivenCost([claim], cost);
    return decisionOfOne(claim, this.store.runOne('charge', claim));
  }
}
