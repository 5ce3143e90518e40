import type { Type } from '@nestjs/common';
import { invalid } from '../../core/bounds.js';
import { isRecord, readFields, readFunction } from '../../core/loose-input.js';
import { adopt } from '../../core/maybe-promise.js';
import { CHECK, METER, type Metering } from '../../limiter/charge/reservation.js';
import type { Reporter } from '../../limiter/telemetry/reporter.js';
import { amountOf, applyCost, checkCostForm, CostMistake, isByUnit } from '../../policy/cost.js';
import { BadInputException, type RateLimitRequest } from '../../policy/request.js';
import type { Rule, RuleClaim } from '../../policy/rule.js';
import { injectBeside, type Wrapper } from '../internals/framework.js';

/** A `CostEstimate`. Its functions are called as its methods. */
interface Estimate extends Partial<Metering> {
  estimate: unknown;
  actual?(result: unknown, request: RateLimitRequest): unknown;
  actualOnError?(error: unknown, request: RateLimitRequest): unknown;
}

const ESTIMATE_FIELDS = ['estimate', 'actual', 'actualOnError'];

/** How V8 and Node word the use of a value that is missing or of the wrong kind. */
const MISSING_FIELD =
  /^Cannot (?:read|destructure|convert|use)|is not (?:a function|iterable)|must be (?:of type|an instance)/;

const SUBJECT = 'The cost of the request';

/** A handler's `@TokenCost`, checked. */
export class CostSource {
  isEstimate = true;
  /** Whether it corrects the estimate from what the handler returns or throws. */
  seesResult = true;
  hasActual = false;
  isMetering = false;

  /** Until a provider has been resolved, it has no estimate. */
  source: Estimate = { estimate: undefined };
  private readonly subject: string;

  /** @param rules Those that are known at start-up. */
  constructor(
    private readonly declared: unknown,
    label: string,
    private readonly rules: readonly Rule[],
    private readonly reporter: Reporter,
  ) {
    this.subject = `@TokenCost on ${label}`;
    if (!isClass(declared)) this.adopt(declared);
  }

  async resolveProvider(beside: Wrapper): Promise<void> {
    const { declared } = this;
    if (!isClass(declared)) return;
    const subject = `${this.subject}: ${declared.name}`;
    const provider = await injectBeside(beside, declared).catch((cause: unknown) => {
      throw new TypeError(
        `${subject} is not provided, or is request-scoped. List it in the providers of the ` +
          "handler's module, or import a module that exports it. Its functions get the request, so " +
          'neither it nor what it injects needs that scope',
        { cause },
      );
    });
    if (!isRecord(provider) || provider.estimate === undefined) {
      throw new TypeError(
        `${subject} must be a provider that has an estimate, and is not request-scoped`,
      );
    }
    this.adopt(provider);
  }

  /** A request that lacks what the function reads gets a 400. */
  estimate(request: RateLimitRequest): unknown {
    const { source } = this;
    if (typeof source.estimate !== 'function') return source.estimate;
    try {
      const cost = adopt(source.estimate.call(source, request) as unknown);
      return cost instanceof Promise ? cost.catch((error: unknown) => this.reject(error)) : cost;
    } catch (error) {
      return this.reject(error);
    }
  }

  /** A request that has no sound cost gets a 400, unless that is the app's own mistake. */
  apply(claims: readonly RuleClaim[], cost: unknown): void {
    try {
      applyCost(claims, cost, SUBJECT);
      if (cost !== this.source.estimate) checkDigits(cost, claims);
    } catch (error) {
      const { message } = error as Error;
      if (error instanceof CostMistake) {
        const hasUnit = ({ rule }: RuleClaim): boolean =>
          rule.takesCost && Object.hasOwn(cost as object, rule.unit);
        if (!isByUnit(cost) || claims.some(hasUnit))
          throw new TypeError(`${this.subject}: ${message}`);
        // A client can send an object in the place of a number, and the app can misspell a unit.
        this.reporter.fault(this.subject, error);
      }
      throw new BadInputException(message, error);
    }
  }

  private async reject(error: unknown): Promise<never> {
    if (!isMissingField(error)) throw error;
    // It may as well be a field of the app's own that is missing.
    this.reporter.fault(this.subject, error);
    const problem = 'a field that it depends on is missing or of the wrong type';
    throw new BadInputException(`${SUBJECT} is unknown: ${problem}`, error);
  }

  private adopt(declared: unknown): void {
    const { subject } = this;
    this.isEstimate = isRecord(declared) && ESTIMATE_FIELDS.some((field) => field in declared);
    const source = (this.source = this.isEstimate
      ? (declared as Estimate)
      : { estimate: declared });
    // A provider may have other members, but in a literal one would be a typing mistake.
    if (declared === this.declared && source.constructor === Object)
      readFields(source, ESTIMATE_FIELDS, subject);
    source[CHECK]?.(subject);
    const corrections = (['actual', 'actualOnError'] as const).filter(
      (field) => source[field] !== undefined,
    );
    for (const field of corrections)
      readFunction(Reflect.get(source, field), `${subject}: ${field}`);
    this.isMetering = METER in source;
    this.hasActual = source.actual !== undefined && !this.isMetering;
    this.seesResult = corrections.length > 0 || this.isMetering;
    if (typeof source.estimate !== 'function') this.checkConstant(source.estimate);
  }

  /** Throws if it is malformed, or can never be admitted. */
  private checkConstant(cost: unknown): void {
    checkCostForm(cost, this.subject);
    const limits = this.rules.map((rule) => ({ rule, limit: constantLimitOf(rule) }));
    for (const each of limits) {
      const { rule, limit } = each;
      const amount = amountOf(cost, each, limits, this.subject);
      if (!rule.takesCost || amount <= limit) continue;
      throw invalid(this.subject, `at most the limit "${rule.name}" of ${limit}`, amount);
    }
  }
}

function constantLimitOf({ amount, burst = amount }: Rule): number {
  return typeof burst === 'number' && amount !== Infinity ? burst : Infinity;
}

function isClass(value: unknown): value is Type {
  // Only a class's prototype cannot be replaced.
  return (
    typeof value === 'function' &&
    Object.getOwnPropertyDescriptor(value, 'prototype')?.writable === false
  );
}

/**
 * A caller who sends a string can turn a sum into text: `1.25 + '4096'` is `'1.254096'`. A whole
 * number that was joined that way can only come to more, so that is all that is taken.
 */
function checkDigits(cost: unknown, claims: readonly RuleClaim[]): void {
  for (const { rule } of claims) {
    const amount = isByUnit(cost) ? cost[rule.unit] : cost;
    if (!rule.takesCost || typeof amount !== 'string' || /^\s*\d+(?:\.0+)?\s*$/.test(amount))
      continue;
    throw invalid(SUBJECT, 'a number, or a string of plain digits', amount);
  }
}

/** By name, since under Jest the errors of Node's own modules come from another realm. */
function isMissingField(error: unknown): boolean {
  const { name, message = '' } = (error ?? {}) as Partial<Error>;
  return name === 'TypeError' && MISSING_FIELD.test(message);
}
