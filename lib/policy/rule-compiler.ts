import type { FromRequest } from './request.js';
import { compileRule, readAmount, type Rule, type Scope } from './rule.js';

/** How many patterns are kept before the oldest has to be compiled again. */
const REMEMBERED_PATTERNS = 64;

/** Stands for a value that may differ between the limits of one pattern. */
const VARIES = Symbol('varies');

/** What limits have in common that differ only in their amounts and functions. */
interface Pattern {
  /** In the order that they were written. */
  fields: string[];
  values: unknown[];
  /** It holds no function, which could keep a request alive. */
  rule: Rule;
}

/**
 * Compiles the limits of one scope. A policy function or a factory's user gives them anew on each
 * call, often with each caller's own amount, so a pattern that was seen before is not checked again.
 */
export class RuleCompiler {
  private readonly patterns: Pattern[] = [];

  constructor(readonly scope: Scope) {}

  /** Goes by fields and not identity: a caller may build a new object, or change an old one. */
  compile(limit: unknown): Rule {
    // An instance of a class may keep its fields in getters, where no comparison sees them.
    if (!isPlain(limit)) return compileRule(limit, this.scope);
    for (const pattern of this.patterns) {
      if (matches(limit, pattern)) return fillIn(pattern.rule, limit);
    }
    const rule = compileRule(limit, this.scope);
    if (this.patterns.length === REMEMBERED_PATTERNS) this.patterns.shift();
    this.patterns.push(patternOf(limit, rule));
    return rule;
  }
}

type Fields = Record<string, unknown>;

function isPlain(limit: unknown): limit is Fields {
  return (limit as object | undefined)?.constructor === Object;
}

function fixedPart(field: string, value: unknown): unknown {
  const varies = field === 'limit' || field === 'concurrency' || typeof value === 'function';
  return varies ? VARIES : value;
}

function patternOf(limit: Fields, rule: Rule): Pattern {
  const fields: string[] = [];
  for (const field in limit) fields.push(field);
  const key = typeof rule.key === 'function' ? 'ip' : rule.key;
  const amount = typeof rule.amount === 'function' ? 0 : rule.amount;
  return {
    fields,
    values: fields.map((field) => fixedPart(field, limit[field])),
    rule: { ...rule, amount, key, skip: undefined },
  };
}

function matches(limit: Fields, { fields, values }: Pattern): boolean {
  let at = 0;
  for (const field in limit) {
    if (field !== fields[at] || fixedPart(field, limit[field]) !== values[at]) return false;
    at++;
  }
  return at === fields.length;
}

function fillIn(rule: Rule, limit: Fields): Rule {
  const { key, skip } = limit;
  if (limit.limit === rule.amount && typeof key !== 'function' && skip === undefined) return rule;
  return {
    ...rule,
    amount: readAmount(limit, rule.budget.holdsSlots, rule.scope),
    key: typeof key === 'function' ? (key as Rule['key']) : rule.key,
    skip: skip as FromRequest<unknown> | undefined,
  };
}
