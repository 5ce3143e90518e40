import { invalid, show } from '../core/bounds.js';
import type { FromRequest } from './request.js';
import { compileRule, type Rule, type Scope } from './rule.js';

const MAX_LIMITS = 16;

/** How many different limits a policy function can give before the oldest is compiled again. */
const REMEMBERED_LIMITS = 64;

interface Remembered {
  /** Each field's name and then its value, in the order that they were written. */
  entries: unknown[];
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
    this.rules = this.choose
      ? []
      : Array.from(this.listOf(policy), (limit) => compileRule(limit, scope));
    checkNames(this.rules, scope.place);
  }

  /** The rules for what the policy function gave. */
  rulesFor(chosen: unknown): Rule[] {
    const limits = this.listOf(chosen);
    const rules = new Array<Rule>(limits.length);
    for (let index = 0; index < limits.length; index++) rules[index] = this.recall(limits[index]);
    return rules;
  }

  private listOf(policy: unknown): readonly unknown[] {
    const { place } = this.scope;
    if (typeof policy !== 'object' || policy === null) {
      const subject = `${place}: ${this.choose ? 'the result of the policy function' : 'a policy'}`;
      throw invalid(subject, 'a limit or a list of limits, with [] for none', policy);
    }
    const limits = Array.isArray(policy) ? policy : [policy];
    if (limits.length <= MAX_LIMITS) return limits;
    throw new RangeError(
      `${place} has ${limits.length} limits. A policy has ${MAX_LIMITS} at most`,
    );
  }

  /** Compares fields and not identity: a function may build a new object, or change an old one. */
  private recall(limit: unknown): Rule {
    const fields = limit as Record<string, unknown>;
    for (const known of this.remembered) if (hasEntries(fields, known.entries)) return known.rule;
    const rule = compileRule(limit, this.scope);
    // An instance of a class may keep its fields in getters, where no comparison sees them.
    if (Object.getPrototypeOf(limit) !== Object.prototype) return rule;
    if (this.remembered.length === REMEMBERED_LIMITS) this.remembered.shift();
    this.remembered.push({ entries: Object.entries(fields).flat(), rule });
    return rule;
  }
}

function hasEntries(fields: Record<string, unknown>, entries: unknown[]): boolean {
  let at = 0;
  for (const field in fields) {
    if (field !== entries[at] || fields[field] !== entries[at + 1]) return false;
    at += 2;
  }
  return at === entries.length;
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
