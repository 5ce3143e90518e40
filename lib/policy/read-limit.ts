import { type Algorithm, ALGORITHMS } from '../core/algorithms/algorithm.js';
import { invalid, MAX_LIMIT } from '../core/bounds.js';
import { type Calendar, type PeriodUnit, readCalendar } from '../core/calendar.js';
import {
  optionalReader,
  readChoice,
  readDuration,
  readFields,
  readFlag,
  readFunction,
  readName,
  readWhole,
  unquote,
} from '../core/loose-input.js';
import type { Budget, OutagePolicy } from '../stores/claim.js';
import type { LimitKey } from './limit.js';
import type { FromRequest } from './request.js';
import type { Budgets, Rule, Scope } from './rule.js';

type Fields = Record<string, unknown>;

const COMMON_FIELDS = ['key', 'name', 'skip', 'dryRun', 'onStoreError'];
const COUNTING_FIELDS = ['unit', 'count', 'isFailure', 'blockFor', ...COMMON_FIELDS];
const FIELDS = {
  window: ['limit', 'window', 'algorithm', 'burst', ...COUNTING_FIELDS],
  quota: ['limit', 'period', 'alertAt', ...COUNTING_FIELDS],
  slots: ['concurrency', 'maxHold', ...COMMON_FIELDS],
};

const WRITE_WINDOW = "Write window, with a unit: window: '1m'";
const ADVICE_FOR_ALL: [string, string][] = [
  ['ttl', WRITE_WINDOW],
  ['windowMs', WRITE_WINDOW],
  ['duration', WRITE_WINDOW],
  ['points', 'Write limit'],
  ['max', 'Write limit'],
  ['blockDuration', "Write blockFor, with a unit: blockFor: '15m'"],
  ['getTracker', 'Write key'],
  ['skipIf', 'Write skip'],
  ['alertAt', 'Only a quota, which has a period, has alerts'],
  ['anchor', "It goes in the period: period: { every: 'month', anchor }"],
  ['timeZone', "It goes in the period: period: { every: 'day', timeZone }"],
];
const KEEP_ONE = 'A quota has period in place of window and algorithm. Keep one of the two';
const ADVICE = {
  window: new Map(ADVICE_FOR_ALL),
  quota: new Map([...ADVICE_FOR_ALL, ['window', KEEP_ONE], ['algorithm', KEEP_ONE]]),
  slots: new Map(ADVICE_FOR_ALL),
};

const WRITE_PERIOD = ". For a calendar quota, write period: 'month' or 'year' in place of window";

const ALGORITHM_NAMES = Object.keys(ALGORITHMS) as Algorithm[];
const PERIOD_UNITS: PeriodUnit[] = ['day', 'week', 'month', 'year', 'lifetime'];
const MAX_ALERTS = 16;

/** Checks a limit as a user wrote it. The error names its place and the fix. */
export function readLimit(limit: unknown, scope: Scope): Rule {
  const { place } = scope;
  const kind = kindOf(limit);
  const fields = readFields(limit, FIELDS[kind], `${place}: a limit`, ADVICE[kind]);
  const optional = optionalReader(fields, place);
  const holdsSlots = kind === 'slots';

  const key = optional('key', 'ip', readKey);
  const variables = readVariables(fields, { scope, holdsSlots, key });
  const { period } = variables;
  const count = optional<Rule['count']>('count', 'all', (value, subject) =>
    readChoice(value, ['all', 'failures', 'successes'], subject),
  );
  const usualUnit = count === 'failures' ? 'requests' : scope.defaultUnit;
  const unit = holdsSlots ? 'concurrency' : optional('unit', usualUnit, readUnit);
  const { algorithm, windowMs } = readCounting(kind, fields, place);

  if (period && scope.quotaObstacle) throw new TypeError(`${place}: ${scope.quotaObstacle}`);
  if (variables.isFailure && count === 'all') {
    throw new TypeError(`${place}: isFailure needs count: 'failures' or 'successes'`);
  }

  const keyKind = typeof key === 'function' ? 'custom' : key;
  const usualName = [scope.namePrefix, keyKind, unit, !holdsSlots && spanName(period, windowMs)];
  const name = optional('name', usualName.filter(Boolean).join('-'), readName);
  // The id is part of the stored formats.
  const budgetsFor = (span: number | PeriodUnit): Budgets => {
    const budgetOf = (keys: string): Budget => {
      const id = JSON.stringify([scope.id, name, algorithm, span, unit, keys]);
      const bookId = period && JSON.stringify([scope.id, name, 'holds', unit, keys]);
      return { id, algorithm, windowMs, holdsSlots, bookId };
    };
    return { byKey: budgetOf(keyKind), byAddress: budgetOf(`${keyKind} absent`) };
  };

  return ruleWith(variables, {
    scope,
    name,
    unit,
    holdsSlots,
    takesCost: !holdsSlots && unit !== 'requests',
    isWholeCurrency: /^(?:usd|eur|gbp|dollars)$/i.test(unit),
    count,
    blockMs: optional('blockFor', 0, readDuration),
    dryRun: optional('dryRun', false, readFlag) || scope.dryRun,
    onStoreError: optional('onStoreError', period ? 'deny' : scope.onStoreError, readOutagePolicy),
    budgets: period
      ? (Object.fromEntries(PERIOD_UNITS.map((every) => [every, budgetsFor(every)])) as Record<
          PeriodUnit,
          Budgets
        >)
      : budgetsFor(windowMs),
  });
}

/** What may differ between limits that count the same budget: their amounts and their functions. */
export type Variables = Pick<
  Rule,
  'skip' | 'key' | 'amount' | 'burst' | 'period' | 'alertAt' | 'isFailure'
>;

/** This runs on each request to a policy function, so it words a subject only for what is there. */
export function readVariables(
  { limit, concurrency, key, skip, burst, period, alertAt, isFailure }: Fields,
  rule: Pick<Rule, 'scope' | 'holdsSlots' | 'key'>,
): Variables {
  const { place } = rule.scope;
  const variables: Variables = {
    skip: skip === undefined ? skip : readFunction(skip, `${place}: skip`),
    key: typeof key === 'function' ? (key as LimitKey) : rule.key,
    amount: rule.holdsSlots
      ? functionOr(readAmount, concurrency, `${place}: concurrency`)
      : functionOr(readAmount, limit, `${place}: limit`),
    burst: burst === undefined ? burst : functionOr(readBurst, burst, `${place}: burst`),
    period: period === undefined ? period : functionOr(readCalendar, period, `${place}: period`),
    alertAt: alertAt === undefined ? alertAt : readShares(alertAt, `${place}: alertAt`),
    isFailure: isFailure === undefined ? isFailure : readFunction(isFailure, `${place}: isFailure`),
  };
  if (typeof variables.period === 'object') checkAlerts(variables.period, variables.alertAt, place);
  return variables;
}

/** Every rule is made here, so that all have one shape in V8. */
export function ruleWith(
  { skip, key, amount, burst, period, alertAt, isFailure }: Variables,
  fixed: Omit<Rule, keyof Variables | 'asks'>,
): Rule {
  return {
    scope: fixed.scope,
    name: fixed.name,
    unit: fixed.unit,
    holdsSlots: fixed.holdsSlots,
    takesCost: fixed.takesCost,
    isWholeCurrency: fixed.isWholeCurrency,
    count: fixed.count,
    blockMs: fixed.blockMs,
    dryRun: fixed.dryRun,
    onStoreError: fixed.onStoreError,
    budgets: fixed.budgets,
    skip,
    key,
    amount,
    burst,
    period,
    alertAt,
    isFailure,
    asks:
      isFunction(skip) ||
      isFunction(key) ||
      isFunction(amount) ||
      isFunction(burst) ||
      isFunction(period),
  };
}

export function readAmount(value: unknown, subject: string): number {
  const isInfinite =
    typeof value === 'string'
      ? value.trim().toLowerCase() === 'infinity'
      : unquote(value) === Infinity;
  return isInfinite ? Infinity : readWhole(value, 0, MAX_LIMIT, subject);
}

export function readBurst(value: unknown, subject: string): number {
  return readWhole(value, 0, MAX_LIMIT, subject);
}

export function readOutagePolicy(value: unknown, subject: string): OutagePolicy {
  return readChoice(value, ['local', 'allow', 'deny'], subject);
}

export function checkAlerts({ every }: Calendar, alertAt: unknown, place: string): void {
  if (every !== 'lifetime' || alertAt === undefined) return;
  throw new TypeError(`${place}: alertAt needs a calendar period, and 'lifetime' is none`);
}

function isFunction(value: unknown): value is FromRequest<unknown> {
  return typeof value === 'function';
}

function functionOr<T>(
  read: (value: unknown, subject: string) => T,
  value: unknown,
  subject: string,
): T | FromRequest<unknown> {
  return isFunction(value) ? value : read(value, subject);
}

function kindOf(limit: unknown): keyof typeof FIELDS {
  if (typeof limit !== 'object' || limit === null) return 'window';
  return 'concurrency' in limit ? 'slots' : 'period' in limit ? 'quota' : 'window';
}

function readCounting(
  kind: keyof typeof FIELDS,
  fields: Fields,
  place: string,
): Pick<Budget, 'algorithm' | 'windowMs'> {
  const optional = optionalReader(fields, place);
  if (kind === 'slots') {
    return { algorithm: 'sliding-window', windowMs: optional('maxHold', 3_600_000, readDuration) };
  }
  if (kind === 'quota') {
    if (fields.period === undefined) throw invalid(`${place}: period`, "like 'month'", undefined);
    return { algorithm: 'quota', windowMs: 0 };
  }
  const windowMs = readDuration(fields.window, `${place}: window`, 1, WRITE_PERIOD);
  const algorithm = optional('algorithm', 'sliding-window', (value, subject) =>
    readChoice(value, ALGORITHM_NAMES, subject),
  );
  if (fields.burst !== undefined && algorithm !== 'token-bucket') {
    throw new TypeError(`${place}: burst needs algorithm: 'token-bucket'`);
  }
  return { algorithm, windowMs };
}

function spanName(period: Rule['period'], windowMs: number): string {
  if (period) return isFunction(period) ? 'quota' : period.every;
  return windowMs % 1000 === 0 ? `${windowMs / 1000}s` : `${windowMs}ms`;
}

/** A near miss of a built-in unit would silently count something else. */
function readUnit(value: unknown, subject: string): string {
  const unit = readName(value, subject);
  const builtIn = /^(request|token)s?$/i.exec(unit)?.[1].toLowerCase().concat('s');
  if (builtIn !== undefined && unit !== builtIn) throw invalid(subject, `'${builtIn}'`, value);
  if (unit === 'concurrency') throw invalid(subject, 'another word; see { concurrency }', value);
  return unit;
}

function readKey(value: unknown, subject: string): LimitKey {
  if (isFunction(value)) return value as LimitKey;
  return readChoice(
    value,
    ['ip', 'user', 'global'] as const,
    `${subject}, unless it is a function,`,
  );
}

function readShares(value: unknown, subject: string): number[] {
  if (!Array.isArray(value) || value.length > MAX_ALERTS) {
    throw invalid(subject, `a list of up to ${MAX_ALERTS} shares, such as [0.5, 0.8]`, value);
  }
  return value.map((given: unknown) => {
    const share = unquote(given);
    if (typeof share === 'number' && share > 0 && share < 1) return share;
    throw invalid(`${subject}: a share`, 'above 0 and below 1, as 0.8 is for 80%', given);
  });
}
