import { show } from '../../core/bounds.js';
import { checkNames, type CompiledPolicy } from '../../policy/compiled-policy.js';
import { isAlwaysLate, type Resolvable } from '../../policy/resolution.js';
import type { Rule } from '../../policy/rule.js';
import type { Transport } from '../../transports/transport.js';
import { TRANSPORTS } from '../../transports/transports.js';
import type { HandlerName, PolicyBook } from '../policy-book.js';
import { CostSource } from './cost-source.js';
import { classDeclarations, type Declarations, methodDeclarations } from './declarations.js';
import type { Handler } from './handlers.js';

/** All that can be known of a handler's limits before a request comes. */
export interface Plan {
  readonly handler: Handler;
  readonly transport: Transport;
  /** Its limits, and its policy functions. */
  readonly items: readonly Resolvable[];
  readonly hasPolicyFunction: boolean;
  readonly cost: CostSource | undefined;
  readonly hasCost: boolean;
  /** Whether its charges may be settled, by `actual` or through `@Reserved()`. */
  readonly settles: boolean;
  /** Whether anything may have to be done after the app's guards. */
  readonly mayBeLate: boolean;
  /** Whether its result, or the way it ends, may matter. */
  readonly mayWatch: boolean;
  /** False for a field resolver on which Nest runs no exception filter. */
  isFiltered: boolean;
}

/** Gives nothing for a handler that has no limits. It throws on a mistake in them. */
export function planFor(
  handler: Handler,
  id: string,
  book: PolicyBook,
  hasSkip: boolean,
): Plan | undefined {
  const { label } = handler;
  const own = methodDeclarations(handler.type, handler.method) ?? {};
  const policies = policiesOf(handler, own, { id, label }, book);
  const rules = policies.flatMap((policy) => policy.rules);
  const hasPolicyFunction = policies.some((policy) => policy.choose);
  const cost = costOf(own, label);

  checkRules(rules, handler, cost !== undefined);
  if (cost && !hasPolicyFunction && !rules.some((rule) => rule.takesCost)) {
    throw new TypeError(
      `@TokenCost on ${label} has no limit to charge it to. Add a @RateLimit whose unit is not 'requests'`,
    );
  }
  cost?.checkAgainst(rules);
  if (rules.length === 0 && !hasPolicyFunction) {
    if (own.reserves) throw new TypeError(`@Reserved() on ${label} has no limit. Add a @RateLimit`);
    return undefined;
  }

  const hasCost = cost !== undefined;
  const settles = own.reserves === true || cost?.actual !== undefined;
  const mayWatch = hasPolicyFunction || cost?.actual !== undefined || rules.some(needsOutcome);
  const isLate = (rule: Rule): boolean => isAlwaysLate(rule, hasCost) || hasFunction(rule);
  return {
    handler,
    transport: TRANSPORTS[handler.transport],
    items: policies.flatMap((policy): readonly Resolvable[] =>
      policy.choose ? [policy] : policy.rules,
    ),
    hasPolicyFunction,
    cost,
    hasCost,
    settles,
    mayBeLate: hasSkip || settles || mayWatch || rules.some(isLate),
    mayWatch,
    isFiltered: true,
  };
}

/** Whether a charge is corrected when its request ends. */
export function needsOutcome({ budget, count }: Rule): boolean {
  return budget.holdsSlots || count !== 'all';
}

/** Throws unless these limits can stand together on this handler. */
export function checkRules(
  rules: readonly Rule[],
  { label, transport }: Handler,
  hasCost: boolean,
): void {
  checkNames(rules, label);
  const unit = rules.find((rule) => rule.takesCost)?.unit;
  const other = rules.find((rule) => rule.takesCost && rule.unit !== unit)?.unit;
  if (!hasCost && other !== undefined) {
    throw new TypeError(
      `${label} has limits in the units ${show(unit)} and ${show(other)}. ` +
        'Add a @TokenCost with a record that has them all',
    );
  }
  if (transport === 'rpc' && rules.some(({ key }) => key === 'ip')) {
    throw new TypeError(
      `${label} is a microservice handler and has no address, but a limit on it is keyed by 'ip', ` +
        "which is the default. Set key to 'global', 'user' or a function",
    );
  }
}

/** The nearest `@RateLimit` wins, and a `@SkipRateLimit` hides everything further out. */
function policiesOf(
  handler: Handler,
  own: Declarations,
  name: HandlerName,
  book: PolicyBook,
): CompiledPolicy[] {
  const levels = [own, ...classDeclarations(handler.type)];
  const skipsFrom = levels.findIndex(({ skips }) => skips);
  const reached = skipsFrom < 0 ? levels : levels.slice(0, skipsFrom + 1);
  const nearest = reached.find(({ policies }) => policies)?.policies;
  const isApi =
    handler.transport === 'http' || (handler.transport === 'graphql' && !handler.isField);
  const takesDefaults = isApi && skipsFrom < 0;

  const policies = [
    takesDefaults ? book.always : undefined,
    ...(nearest?.map((policy) => book.forHandler(policy, name)) ?? []),
    takesDefaults && !nearest ? book.defaultFor(name) : undefined,
  ];
  // A policy that is named twice, as by `always` and a decorator, is charged once.
  return [...new Set(policies)].filter((policy) => policy !== undefined);
}

function costOf({ costs = [] }: Declarations, label: string): CostSource | undefined {
  if (costs.length > 1) throw new TypeError(`${label} has two @TokenCost decorators. Keep one`);
  return costs.length === 1 ? new CostSource(costs[0], label) : undefined;
}

function hasFunction({ key, amount, skip }: Rule): boolean {
  return typeof key === 'function' || typeof amount === 'function' || skip !== undefined;
}
