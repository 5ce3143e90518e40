import type { MaybePromise } from '../core/maybe-promise.js';
import type { AddressKeyer } from '../policy/bare-key.js';
import { checkNames, type CompiledPolicy } from '../policy/compiled-policy.js';
import { applyCost, checkCostForm } from '../policy/cost.js';
import { type RateLimitRequest, UNKNOWN_ADDRESS } from '../policy/request.js';
import type { Exemption, Step } from '../policy/resolution.js';
import { budgetsOf, type RuleClaim, ruleOf, takesCost } from '../policy/rule.js';
import type { Admission, Terms } from './admission.js';
import type { Engine } from './engine.js';

/** How the app's callers are understood. It is the same for the guard, so both reach one budget. */
export interface CallerReader extends AddressKeyer {
  /** The request that a platform's request, a socket or `{ user }` stands for. */
  requestOf(caller: object): MaybePromise<RateLimitRequest>;
  /** Whether a request came over a connection, even one whose address is no longer known. */
  isConnected(request: RateLimitRequest): boolean;
}

/** What all the calls of one app share. */
export interface LimiterContext {
  readonly engine: Engine;
  readonly reader: CallerReader;
  readonly enabled: boolean;
  /** The module's `skip`. */
  readonly exemption: Exemption | undefined;
}

/** See {@link Terms.steps}. */
export function stepsOf(
  items: readonly Step[],
  { enabled, exemption }: LimiterContext,
): Terms['steps'] {
  return !enabled ? [] : exemption ? [exemption, ...items] : items;
}

/** The terms of one kind of call in code, on some policies that are decided together. */
export class ServiceTerms implements Terms {
  readonly engine: Engine;
  readonly items: Terms['items'];
  readonly steps: Terms['steps'];
  readonly policies: readonly string[];
  readonly place: string;
  readonly settles: boolean;
  private readonly hasFunction: boolean;

  constructor(
    readonly mode: 'consume' | 'reserve' | 'peek',
    compiled: readonly CompiledPolicy[],
    private readonly context: LimiterContext,
  ) {
    const [first] = compiled;
    const isLone = compiled.length === 1;
    this.engine = context.engine;
    this.items = isLone ? first.items : compiled.flatMap(({ items }) => items);
    this.steps = stepsOf(this.items, context);
    this.policies = compiled.map(({ scope }) => scope.label);
    this.place = isLone ? first.scope.place : `The policies ${JSON.stringify(this.policies)}`;
    this.settles = mode === 'reserve';
    this.hasFunction = compiled.some(({ choose }) => choose);
    if (!isLone)
      checkNames(
        compiled.flatMap(({ rules }) => rules),
        this.place,
      );
  }

  /** A call in code brings its cost. That is checked even if no limit takes it. */
  prepare(claims: readonly RuleClaim[], { view, cost }: Pick<Admission, 'view' | 'cost'>): void {
    if (this.hasFunction) checkNames(claims.map(ruleOf), this.place);
    for (let index = 0; view && index < claims.length; index++) {
      if (claims[index].key === UNKNOWN_ADDRESS) this.checkAddress(claims[index], view);
    }
    if (cost !== undefined) {
      if (!claims.some(takesCost)) checkCostForm(cost, 'cost');
      applyCost(claims, cost, 'cost');
    } else if (claims.length > 1 && this.mode !== 'peek') applyCost(claims, 1, 'cost');
  }

  private checkAddress({ rule, budget, calendar }: RuleClaim, request: RateLimitRequest): void {
    const isByAddress = rule.key === 'ip' || budget === budgetsOf(rule, calendar).byAddress;
    if (!isByAddress || this.context.reader.isConnected(request)) return;
    throw new TypeError(
      `${this.place} finds neither its key nor an address in the caller. Pass the request, or a key`,
    );
  }
}
