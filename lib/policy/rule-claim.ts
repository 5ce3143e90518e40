import type { Budget, Claim } from '../stores/store.js';
import type { Rule } from './rule.js';

/** A claim that knows which limit made it. */
export interface RuleClaim extends Claim {
  rule: Rule;
}

export const ruleOf = ({ rule }: RuleClaim): Rule => rule;

/** A claim for one request, to be spent for good. */
export function claimFor(rule: Rule, budget: Budget, key: string, limit: number): RuleClaim {
  return {
    budget,
    key,
    limit,
    cost: 1,
    take: 'final',
    pending: 0,
    blockMs: rule.blockMs,
    dryRun: rule.dryRun,
    receipt: undefined,
    degraded: false,
    rule,
  };
}
