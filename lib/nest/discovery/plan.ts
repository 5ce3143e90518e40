import { show } from '../../core/bounds.js';
import { isEnforced } from '../../limiter/decision.js';
import { type CallSoFar, Terms } from '../../limiter/terms.js';
import { checkNames, type CompiledPolicy, type Resolvable } from '../../policy/compiled-policy.js';
import type { HandlerName, PolicyRegistry } from '../../policy/policy-registry.js';
import {
  needsOutcome,
  type Rule,
  type RuleClaim,
  ruleOf,
  type Scope,
  takesCost,
} from '../../policy/rule.js';
import type { Transport } from '../../transports/transport.js';
import { TRANSPORTS } from '../../transports/transports.js';
import type { Runtime } from '../runtime.js';
import { CostSource } from './cost-source.js';
import {
  asksForLimits,
  classDeclarations,
  type Declarations,
  methodDeclarations,
} from './declarations.js';
import type { Handler } from './handlers.js';
import { WaitSource } from './wait-source.js';

/** All that can be known of a handler's limits before a request comes. */
export class Plan extends Terms {
  readonly transport: Transport;
  override readonly cost: CostSource | undefined;
  readonly wait: WaitSource | undefined;
  /** Whether a parameter is `@Reserved()`. */
  readonly reserves: boolean;
  /** Whether anything may have to be done after the app's guards. */
  readonly mayBeLate: boolean;
  /** The enhancers that Nest does not run, as it may not on a field resolver. */
  lacks: readonly string[] = [];

  private readonly mayNeedOutcome: boolean;
  private readonly alwaysScope: Scope | undefined;

  /** Returns undefined for a handler that has no limits. It throws on a mistake in them. */
  static of(handler: Handler, id: string, runtime: Runtime): Plan | undefined {
    const { label } = handler;
    const own = methodDeclarations(handler.type, handler.method) ?? {};
    const plan = new Plan(
      handler,
      own,
      policiesOf(handler, own, { id, label }, runtime.policies),
      runtime,
    );
    if (plan.items.length > 0) return plan;
    if (own.reserves) throw new TypeError(`@Reserved() on ${label} has no limit. Add a @RateLimit`);
    return undefined;
  }

  private constructor(
    readonly handler: Handler,
    private readonly own: Declarations,
    policies: CompiledPolicy[],
    readonly runtime: Runtime,
  ) {
    super('guard', handler.label, policies, runtime);
    const { label, type } = handler;
    const rules = policies.flatMap((policy) => policy.rules);
    const { hasFunction } = this;
    const [cost] = atMostOne(own.costs, '@TokenCost', label);
    const waits = [own, ...classDeclarations(type)].find((level) => level.waits)?.waits;

    this.transport = TRANSPORTS[handler.transport];
    this.reserves = own.reserves === true;
    this.alwaysScope = runtime.policies.always?.scope;
    this.cost = own.costs && new CostSource(cost, label, rules, runtime.engine.reporter);
    this.wait = waits && new WaitSource(atMostOne(waits, '@WaitForBudget', label)[0], label);
    this.mayNeedOutcome = hasFunction || rules.some(needsOutcome);
    this.mayBeLate =
      runtime.exemption !== undefined ||
      runtime.headers.hasFunctions ||
      this.isFollowed ||
      rules.some((rule) => rule.asks || this.isLate(rule));

    this.checkRules(rules);
    if (this.cost && !hasFunction && !rules.some((rule) => rule.takesCost)) {
      throw new TypeError(
        `@TokenCost on ${label} has no limit to charge it to. Add a @RateLimit whose unit is not 'requests'`,
      );
    }
    if (own.waits && !this.items.some((item) => this.mayWait(item))) {
      throw new TypeError(
        `@WaitForBudget on ${label} has no limit to wait for. Add a @RateLimit that does not count failures`,
      );
    }
  }

  get settles(): boolean {
    return this.reserves || this.cost?.seesResult === true;
  }

  /** Whether what the handler returns, or the way that it ends, may matter. */
  private get needsResult(): boolean {
    return this.mayNeedOutcome || this.cost?.seesResult === true;
  }

  /** Whether its calls may have to be followed into the handler. */
  get isFollowed(): boolean {
    return this.needsResult || this.reserves;
  }

  /**
   * Whether a limit waits for the app's guards whatever the request: strangers must neither drain a
   * budget nor hold a slot or a place in line, and no cost function may run for them.
   */
  override isLate(rule: Rule): boolean {
    return (
      rule.key === 'user' ||
      rule.holdsSlots ||
      rule.count === 'successes' ||
      (rule.takesCost && this.cost !== undefined) ||
      (rule.key === 'global' && rule.count !== 'failures') ||
      (this.wait !== undefined && this.mayWait(rule))
    );
  }

  override mayWait(item: Resolvable): boolean {
    return item.scope !== this.alwaysScope && !('count' in item && item.count === 'failures');
  }

  prepare(call: CallSoFar, claims: readonly RuleClaim[]): void {
    if (this.hasFunction)
      this.checkRules(call.claims.filter(isEnforced).concat(claims).map(ruleOf));
    if (this.cost && claims.some(takesCost)) this.cost.apply(claims, call.cost);
  }

  /**
   * Nest runs guards, interceptors and filters on field resolvers only where `GraphQLModule` asks for
   * them. This throws if a decorator would be ignored for that reason.
   */
  doWithout(enhancers: readonly string[], plans: readonly Plan[]): void {
    const { type, label } = this.handler;
    this.lacks = enhancers;
    const needed = this.needsResult ? ['guards', 'interceptors'] : ['guards'];
    // Like any guard on a class, a limit there is meant for its queries unless fields opt in.
    const isForRoots =
      enhancers.includes('guards') &&
      !asksForLimits(this.own) &&
      plans.some(({ handler }) => handler.type === type && !handler.isField);
    if (isForRoots || !needed.some((each) => enhancers.includes(each))) return;
    throw new TypeError(
      `The rate limit on the field resolver ${label} would never run. Give GraphQLModule the ` +
        `option fieldResolverEnhancers: [${needed.map((name) => `'${name}'`).join(', ')}]`,
    );
  }

  /** Throws unless these limits can stand together on this handler. */
  private checkRules(rules: readonly Rule[]): void {
    const { label, transport } = this.handler;
    checkNames(rules, label);
    const unit = rules.find((rule) => rule.takesCost)?.unit;
    const other = rules.find((rule) => rule.takesCost && rule.unit !== unit)?.unit;
    if (!this.cost && other !== undefined) {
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
}

/** The nearest `@RateLimit` wins, and a `@SkipRateLimit` hides everything further out. */
function policiesOf(
  handler: Handler,
  own: Declarations,
  name: HandlerName,
  registry: PolicyRegistry,
): CompiledPolicy[] {
  const levels = [own, ...classDeclarations(handler.type)];
  const skipsFrom = levels.findIndex(({ skips }) => skips);
  const reached = skipsFrom < 0 ? levels : levels.slice(0, skipsFrom + 1);
  const nearest = reached.find(({ policies }) => policies)?.policies;
  const isApi =
    handler.transport === 'http' || (handler.transport === 'graphql' && !handler.isField);
  const takesDefaults = isApi && skipsFrom < 0;

  const policies = [
    takesDefaults ? registry.always : undefined,
    ...(nearest?.map((policy) => registry.forHandler(policy, name)) ?? []),
    takesDefaults && !nearest ? registry.defaultFor(name) : undefined,
  ];
  // A policy that is named twice, as by `always` and a decorator, is charged once.
  return [...new Set(policies)].filter((policy) => policy !== undefined);
}

function atMostOne(declared: unknown[] = [], decorator: string, label: string): unknown[] {
  if (declared.length > 1)
    throw new TypeError(`${label} has two ${decorator} decorators. Keep one`);
  return declared;
}
