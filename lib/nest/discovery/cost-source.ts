import { invalid } from '../../core/bounds.js';
import { isRecord, readFields } from '../../core/loose-input.js';
import { adopt, andThen, attempt, type MaybePromise } from '../../core/maybe-promise.js';
import { BadInputException } from '../../policy/bad-input.exception.js';
import { amountOf, applyCost, checkCostForm } from '../../policy/cost.js';
import type { FromRequest, RateLimitRequest } from '../../policy/request.js';
import { readFunction, type Rule } from '../../policy/rule.js';
import type { RuleClaim } from '../../policy/rule-claim.js';

export type ActualCost = (result: unknown, request: RateLimitRequest) => unknown;

/** How V8 and Node word the use of a value that is missing or of the wrong kind. */
const MISSING_FIELD =
  /^Cannot (?:read|destructure|convert|use)|is not (?:a function|iterable)|must be (?:of type|an instance)/;

const SUBJECT = 'The cost of the request';

/** A handler's `@TokenCost`, checked. */
export class CostSource {
  readonly actual: ActualCost | undefined;
  private readonly estimate: unknown;
  private readonly subject: string;

  constructor(declared: unknown, label: string) {
    const subject = (this.subject = `@TokenCost on ${label}`);
    this.estimate = declared;
    if (isRecord(declared) && ('estimate' in declared || 'actual' in declared)) {
      const { estimate, actual } = readFields(declared, ['estimate', 'actual'], subject);
      this.estimate = estimate;
      this.actual = actual === undefined ? undefined : readFunction(actual, `${subject}: actual`);
    }
    if (typeof this.estimate !== 'function') checkCostForm(this.estimate, subject);
  }

  /** Throws if a constant cost can never be admitted by these limits. */
  checkAgainst(rules: readonly Rule[]): void {
    if (typeof this.estimate === 'function') return;
    const all = rules.map((rule) => ({ rule }));
    for (const rule of rules) {
      const amount = amountOf(this.estimate, rule, all, this.subject);
      if (!rule.takesCost || typeof rule.amount !== 'number' || amount <= rule.amount) continue;
      throw invalid(this.subject, `at most the limit "${rule.name}" of ${rule.amount}`, amount);
    }
  }

  /** Sets the claims' costs. A request that has no sound cost gets a 400. */
  apply(claims: readonly RuleClaim[], request: RateLimitRequest): MaybePromise<void> {
    const { estimate } = this;
    if (typeof estimate !== 'function') return applyCost(claims, estimate, this.subject);
    const cost = attempt(
      () => adopt((estimate as FromRequest<unknown>)(request)),
      (error) => {
        if (!isMissingField(error)) throw error;
        const problem = 'a field that it depends on is missing or of the wrong type';
        throw new BadInputException(`${SUBJECT} is unknown: ${problem}`, error);
      },
    );
    return andThen(cost, (value) => {
      try {
        applyCost(claims, value, SUBJECT);
        checkDigits(value, claims);
      } catch (error) {
        throw new BadInputException((error as Error).message, error);
      }
    });
  }
}

/**
 * A caller who sends a string can turn a sum into text: `1.25 + '4096'` is `'1.254096'`. Plain
 * digits that were joined that way can only come to more, so they are all that is taken.
 */
function checkDigits(cost: unknown, claims: readonly RuleClaim[]): void {
  for (const { rule } of claims) {
    const amount = isRecord(cost) ? cost[rule.unit] : cost;
    if (!rule.takesCost || typeof amount !== 'string' || /^\s*\d+\s*$/.test(amount)) continue;
    throw invalid(SUBJECT, 'a number, or a string of plain digits', amount);
  }
}

/** By name, since under Jest the errors of Node's own modules come from another realm. */
function isMissingField(error: unknown): boolean {
  const { name, message = '' } = (error ?? {}) as Partial<Error>;
  return name === 'TypeError' && MISSING_FIELD.test(message);
}
