import type { MaybePromise, Pending } from '../core/maybe-promise.js';
import { claimsOfKey, keyOn } from '../policy/caller-key.js';
import { checkNames, CompiledPolicy, type Resolvable } from '../policy/compiled-policy.js';
import { applyCost, checkCostForm } from '../policy/cost.js';
import { type RateLimitRequest, UNKNOWN_ADDRESS } from '../policy/request.js';
import { type Resolution, resolve } from '../policy/resolution.js';
import { budgetsOf, type RuleClaim, ruleOf } from '../policy/rule.js';
import { Admission } from './admission.js';
import { isOptions, isRequest, readOptions, readWait } from './call-options.js';
import type { Charge } from './charge/charge.js';
import { type CallSoFar, type LimiterContext, Terms } from './terms.js';
import { applyTicket, readTicket } from './work-id.js';

/** A call that has been decided. */
export type Decided = CallSoFar & { readonly charge?: Charge };

/** The terms of one kind of call in code, on some policies that are decided together. */
export class ServiceTerms extends Terms {
  readonly settles: boolean;
  /** Whether a call has no function to ask, nothing to hold, and no alert or dry run to see to. */
  private readonly isPlain: boolean;
  private readonly operation: 'charge' | 'peek';
  /** The claims of the last bare key, once they are answered. New ones take a tenth of a call. */
  private spare: RuleClaim[] | undefined = undefined;

  constructor(
    override readonly mode: 'consume' | 'reserve' | 'peek',
    place: string,
    compiled: readonly CompiledPolicy[],
    readonly context: LimiterContext,
  ) {
    super(mode, place, compiled, context);
    this.settles = mode === 'reserve';
    this.operation = mode === 'peek' ? mode : 'charge';
    this.isPlain = !this.settles && this.steps === this.items && this.items.every(isPlainRule);
  }

  /** Reads a call's arguments, and decides it. */
  admit(caller: unknown, options: unknown): MaybePromise<Decided> {
    const { enabled, reader } = this.context;
    if (!isRequest(caller)) return this.decide(caller, options, undefined);
    if (options === undefined && isOptions(caller))
      return this.decide(undefined, caller, undefined);
    const view = enabled ? reader.requestOf(caller) : undefined;
    if (view instanceof Promise) return view.then(this.decide.bind(this, undefined, options));
    return this.decide(undefined, options, view);
  }

  /** A call in code brings its cost. That is checked even if no limit takes it. */
  prepare({ view, cost, ticket, skipsQuota }: CallSoFar, claims: readonly RuleClaim[]): void {
    if (this.hasFunction) checkNames(claims.map(ruleOf), this.place);
    for (let index = 0; view && index < claims.length; index++) {
      if (claims[index].key === UNKNOWN_ADDRESS)
        this.checkAddress(claims[index], view as RateLimitRequest);
    }
    if (cost !== undefined) {
      if (!claims.some(({ rule }) => rule.takesCost)) checkCostForm(cost, 'cost');
      applyCost(claims, cost, 'cost');
    } else if (claims.length > 1 && this.mode !== 'peek') applyCost(claims, 1, 'cost');
    if (ticket) applyTicket(this, claims, ticket, skipsQuota);
  }

  private decide(key: unknown, options: unknown, view?: RateLimitRequest): MaybePromise<Decided> {
    const { engine, operation } = this;
    const { reader } = this.context;
    const fields = options === undefined ? undefined : readOptions(options, this.mode);
    const wait = fields && readWait(fields);
    if (wait || !this.isPlain || !engine.reporter.isIdle) {
      const call = new Admission(this, fields?.cost, fields?.meta, fields && readTicket(fields));
      return whenDone(view ? call.run(view, wait) : call.runForKey(key, reader, wait), call);
    }
    // An admission's other steps would do nothing, and take a third of the time.
    const found = view && (resolve(this.items, view, this) as Resolution);
    if (found?.faults) throw found.faults[0].error;
    const claims = found ? found.claims : this.claimsOf(key);
    const call = { claims, view, cost: fields?.cost };
    this.prepare(call, claims);
    const asking = engine.run(operation, claims);
    if (!view) this.spare = asking ? undefined : claims;
    return whenDone(asking, call);
  }

  private claimsOf(key: unknown): RuleClaim[] {
    const { spare, context } = this;
    if (!spare || typeof key !== 'string' || key === '')
      return claimsOfKey(this.items, key, context.reader);
    for (let index = 0; index < spare.length; index++)
      spare[index].reuseFor(keyOn(spare[index].rule, key, context.reader));
    return spare;
  }

  private checkAddress({ rule, budget, calendar }: RuleClaim, request: RateLimitRequest): void {
    const isByAddress = rule.key === 'ip' || budget === budgetsOf(rule, calendar).byAddress;
    if (!isByAddress || this.context.reader.isConnected(request)) return;
    throw new TypeError(
      `${this.place} finds neither its key nor an address in the caller. Pass the request, or a key`,
    );
  }
}

/** The terms of each kind of call on some policies. */
export class PolicyTerms {
  readonly consume: ServiceTerms;
  readonly reserve: ServiceTerms;
  readonly peek: ServiceTerms;

  constructor(policies: readonly CompiledPolicy[], context: LimiterContext) {
    let { place } = policies[0].scope;
    if (policies.length > 1) {
      place = `The policies ${JSON.stringify(policies.map(({ scope }) => scope.label))}`;
      checkNames(
        policies.flatMap(({ rules }) => rules),
        place,
      );
    }
    this.consume = new ServiceTerms('consume', place, policies, context);
    this.reserve = new ServiceTerms('reserve', place, policies, context);
    this.peek = new ServiceTerms('peek', place, policies, context);
  }
}

function isPlainRule(item: Resolvable): boolean {
  return !(
    item instanceof CompiledPolicy ||
    item.asks ||
    item.holdsSlots ||
    item.alertAt ||
    item.dryRun
  );
}

function whenDone(deciding: Pending, call: Decided): MaybePromise<Decided> {
  return deciding ? deciding.then(() => call) : call;
}
