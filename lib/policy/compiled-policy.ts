import { invalid, show } from '../core/bounds.js';
import type { FromRequest } from './request.js';
import { compileRule, type Rule, type Scope } from './rule.js';

const MAX_LIMITS = 16;

/** How many different limits a policy function can give before the oldest is compiled again. */
const REMEMBERED_LIMITS = 64;

interface Remembered {
  fields: Record<string, unknown>;
  fieldCount: number;
  rule: Rule;
}

/** A policy that has been checked as far as it can be without a request. */
export class CompiledPolicy {
  /** Empty for a policy function. */
  readonly rules: readonly Rule[];
  readonly choose: FromRequest<unknown> | undefined;

  private readonly remembered: Remembered[] = [];

  constructor(
    policy: unknown,
    readonly scope: Scope,
  ) {
    this.choose = typeof policy === 'function' ? (policy as FromRequest<unknown>) : undefined;
    this.rules = this.choose ? [] : this.listOf(policy).map((limit) => compileRule(limit, scope));
    checkNames(this.rules, scope.place);
  }

  /** The rules for what the policy function gave. */
  rulesFor(chosen: unknown): Rule[] {
    return this.listOf(chosen).map((limit) => this.recall(limit));
  }

  private listOf(policy: unknown): readonly unknown[] {
    const { place } = this.scope;
    if (typeof policy !== 'object' || policy === null) {
      const subject = `${place}: ${this.choose ? 'the result of the policy function' : 'a policy'}`;
      throw invalid(subject, 'a limit or a list of limits, with [] for none', policy);
    }
    const limits = Array.isArray(policy) ? Array.from(policy) : [policy];
    if (limits.length <= MAX_LIMITS) return limits;
    throw new RangeError(
      `${place} has ${limits.length} limits. A policy has ${MAX_LIMITS} at most`,
    );
  }

  /** Compares fields and not identity: a function may build a new object, or change an old one. */
  private recall(limit: unknown): Rule {
    const fields = limit as Record<string, unknown>;
    for (const known of this.remembered) if (hasFields(fields, known)) return known.rule;
    const rule = compileRule(limit, this.scope);
    // An instance of a class may keep its fields in getters, where no comparison sees them.
    if (Object.getPrototypeOf(limit) !== Object.prototype) return rule;
    if (this.remembered.length === REMEMBERED_LIMITS) this.remembered.shift();
    this.remembered.push({ fields: { ...fields }, fieldCount: Object.keys(fields).length, rule });
    return rule;
  }
}

function hasFields(fields: Record<string, unknown>, known: Remembered): boolean {
  let count = 0;
  for (const field in fields) {
    const value = fields[field];
    if (value !== known.fields[field] || (value === undefined && !(field in known.fields))) {
      return false;
    }
    count++;
  }
  return count === known.fieldCount;
}

/** Names tell the limits on one request apart, in headers too, where case does not count. */
export function checkNames(rules: readonly Rule[], place: string): void {
  for (let later = 1; later < rules.length; later++) {
    const { name } = rules[later];
    for (let earlier = 0; earlier < later; earlier++) {
      const other = rules[earlier].name;
      if (other.length === name.length && other.toLowerCase() === name.toLowerCase()) {
        throw new TypeError(`${place}: two limits are named ${show(name)}. Give one its own name`);
      }
    }
  }
}
