import type { MaybePromise } from '../core/maybe-promise.js';
import type { AddressKeyer } from '../policy/caller-key.js';
import type { CompiledPolicy, Resolvable } from '../policy/compiled-policy.js';
import type { View } from '../policy/early-request.js';
import type { PolicyRegistry } from '../policy/policy-registry.js';
import type { RateLimitRequest } from '../policy/request.js';
import type { Exemption, ResolutionOptions, Step } from '../policy/resolution.js';
import type { Rule, RuleClaim } from '../policy/rule.js';
import type { TicketTerms } from '../stores/holds/quota-claim.js';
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
  readonly policies: PolicyRegistry;
  readonly enabled: boolean;
  /** The module's `skip`. */
  readonly exemption: Exemption | undefined;
}

/** A call, as far as it has come. */
export interface CallSoFar {
  /** Every limit that applies so far, with its answer. */
  readonly claims: readonly RuleClaim[];
  /** Absent if the caller is a bare key. */
  readonly view: View | undefined;
  readonly cost?: unknown;
  readonly ticket?: TicketTerms | undefined;
  readonly skipsQuota?: boolean;
}

export interface CostTerms {
  /** Whether the cost is only a guess. */
  readonly isEstimate: boolean;
  /** Gives the cost or its promise, and never throws. */
  estimate(request: RateLimitRequest): unknown;
}

/** All that start-up works out for the calls to one handler, or to one method of the service. */
export abstract class Terms implements ResolutionOptions {
  readonly engine: Engine;
  /** Its limits and policy functions. */
  readonly items: readonly Resolvable[];
  /** What a request is put through: the module's `skip` and the items, or nothing if it is not enabled. */
  readonly steps: readonly Step[];
  /** The labels of the policies. */
  readonly policies: readonly string[];
  /** Start-up cannot check the limits that a function chooses. */
  protected readonly hasFunction: boolean;
  /** Whether the cost may be corrected afterwards. */
  abstract readonly settles: boolean;
  /** Absent where a call brings its own cost, or costs 1. */
  declare readonly cost?: CostTerms;

  /**
   * @param mode `'guard'` sees how the request ends. In code only `'reserve'` holds anything.
   * @param place How messages point to it.
   */
  constructor(
    readonly mode: 'guard' | 'consume' | 'reserve' | 'peek',
    readonly place: string,
    compiled: readonly CompiledPolicy[],
    { engine, enabled, exemption }: LimiterContext,
  ) {
    this.engine = engine;
    this.items = compiled.length === 1 ? compiled[0].items : compiled.flatMap(({ items }) => items);
    this.steps = !enabled ? [] : exemption ? [exemption, ...this.items] : this.items;
    this.policies = [...new Set(compiled.map(({ scope }) => scope.label))];
    this.hasFunction = compiled.some(({ choose }) => choose);
  }

  /** Sets the cost of each claim. It throws if that is bad, or the call's limits cannot stand together. */
  abstract prepare(call: CallSoFar, claims: readonly RuleClaim[]): void;

  isLate?(rule: Rule): boolean;

  /** Which limits a waiting call waits for. By default, all. */
  mayWait?(rule: Rule): boolean;
}
