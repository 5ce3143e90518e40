import ms from 'ms';
import { checkWhole, invalid, MAX_WINDOW_MS, show } from './bounds.js';

/** No number, duration or flag that a person writes is longer. */
const LONGEST_TEXT = 64;

const DECIMAL = /^[+-]?(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?$/i;
const GROUPED = /^[1-9]\d{0,2}(?:[,.'\s]\d{3})+$/;
const DURATION = /^(\d+(?:_\d+)*(?:\.\d+)?|\.\d+)\s*([a-z]*)$/i;

function textOf(value: unknown): string | undefined {
  return typeof value === 'string' && value.length <= LONGEST_TEXT ? value.trim() : undefined;
}

/** A number as a database driver gives it: from decimal.js, Prisma, big.js or bson. */
export type DecimalLike = { toNumber(): number } | { readonly _bsontype: string };

const BSON_NUMBERS: unknown[] = ['Decimal128', 'Double', 'Int32'];

/** The kind of a value from bson, which has it on its prototype, where no JSON can put it. */
export function bsonTypeOf(value: NonNullable<unknown>): unknown {
  const { _bsontype } = value as { _bsontype?: unknown };
  return _bsontype === undefined || Object.hasOwn(value, '_bsontype') ? undefined : _bsontype;
}

/** JSON holds no function and no class, so a client cannot send one. */
export function isDecimal(value: unknown): value is DecimalLike {
  if (typeof value !== 'object' || value === null) return false;
  const { toNumber } = value as { toNumber?: unknown };
  return typeof toNumber === 'function' || BSON_NUMBERS.includes(bsonTypeOf(value));
}

/** The number in a numeric string, a bigint or a Decimal. Other values come back as is. */
export function unquote(value: unknown): unknown {
  if (typeof value === 'number') return value;
  if (typeof value === 'bigint') return Number(value);
  if (isDecimal(value)) return 'toNumber' in value ? value.toNumber() : Number(value);
  const text = textOf(value);
  return text !== undefined && DECIMAL.test(text) ? Number(text.replaceAll('_', '')) : value;
}

export function readWhole(value: unknown, min: number, max: number, subject: string): number {
  const text = textOf(value);
  // '1,000' and '1.000' are a thousand in some countries and one in others.
  if (text !== undefined && GROUPED.test(text)) {
    const [, beforeZeros] = /^(\d+)[.,]000$/.exec(text) ?? [];
    const readings = [text.replaceAll(/\D/g, ''), beforeZeros ?? []].flat().map(show);
    const fix = `Write ${readings.join(' or ')}`;
    throw new TypeError(`${subject} is ${show(value)}, which is ambiguous. ${fix}`);
  }
  return checkWhole(unquote(value), min, max, subject);
}

/** In whole milliseconds. `ms` would read '60' as milliseconds and '1M' as a minute. */
export function readDuration(
  value: unknown,
  subject: string,
  minMs: number = 1,
  monthAdvice: string = '',
): number {
  const text = textOf(typeof value === 'number' ? String(value) : value);
  const [, digits, unit] = DURATION.exec(text ?? '') ?? [];
  const amount = digits?.replaceAll('_', '');
  const refuse = (advice: string): Error => new TypeError(`${subject} is ${show(value)}${advice}`);
  if (unit === '') throw refuse(`, with no unit. Write '${amount}s' or '${amount}ms'`);
  if (unit === 'M')
    throw refuse(`. Write '${amount}m' for minutes, or days such as '30d'${monthAdvice}`);
  if (/^(?:mo|y)/i.test(unit ?? text ?? '')) {
    throw refuse(
      `, but months and years vary in length. Write days, such as '30d' or '365d'${monthAdvice}`,
    );
  }

  const exact = amount && (ms(`${amount} ${unit}` as ms.StringValue) as number | undefined);
  if (typeof exact !== 'number') {
    throw invalid(subject, "one number with a unit, such as '250ms', '1m' or '1 hour'", value);
  }
  const whole = Math.round(exact);
  if (Math.abs(exact - whole) > 1e-5 || whole < minMs || whole > MAX_WINDOW_MS) {
    throw invalid(subject, `whole milliseconds from '${minMs}ms' to '366d'`, value);
  }
  return whole;
}

/** The boolean in 'true' or 'false'. Other values come back as is. */
export function unquoteFlag(value: unknown): unknown {
  const text = textOf(value)?.toLowerCase();
  return text === 'true' || text === 'false' ? text === 'true' : value;
}

export function readFlag(value: unknown, subject: string): boolean {
  const flag = unquoteFlag(value);
  if (typeof flag === 'boolean') return flag;
  throw invalid(subject, 'true or false', value);
}

/** One of `choices`, whatever its case and the spaces round it. */
export function readChoice<Choice extends string>(
  value: unknown,
  choices: readonly Choice[],
  subject: string,
): Choice {
  const text = textOf(value)?.toLowerCase();
  const choice = choices.find((candidate) => candidate === text);
  if (choice !== undefined) return choice;
  throw invalid(subject, `one of ${choices.map(show).join(', ')}`, value);
}

export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

/**
 * An object with no field but the `known` ones.
 *
 * @param advice What to write instead, for fields that other libraries use.
 */
export function readFields(
  value: unknown,
  known: readonly string[],
  subject: string,
  advice?: ReadonlyMap<string, string>,
): Record<string, unknown> {
  if (!isRecord(value) || value instanceof Promise) {
    throw invalid(subject, `an object with any of ${known.join(', ')}`, value);
  }
  for (const field in value) {
    // V8 inlines `some`, and not `includes`.
    if (known.some((name) => name === field)) continue;
    const fix = advice?.get(field) ?? `The fields are ${known.join(', ')}`;
    throw new TypeError(`${subject} has the unknown field ${show(field)}. ${fix}`);
  }
  return value;
}

type OptionalReader = <T>(
  field: string,
  absent: T,
  read: (value: unknown, subject: string) => T,
) => T;

/** Reads a field that may be left out, with messages that name it and its `place`. */
export function optionalReader(fields: Record<string, unknown>, place: string): OptionalReader {
  return (field, absent, read) =>
    fields[field] === undefined ? absent : read(fields[field], `${place}: ${field}`);
}

export function readFunction<T = (...args: unknown[]) => unknown>(
  value: unknown,
  subject: string,
): T {
  if (typeof value === 'function') return value as T;
  throw invalid(subject, 'a function', value);
}

const LONGEST_NAME = 256;

export function readName(value: unknown, subject: string): string {
  const name = typeof value === 'string' ? value.trim() : '';
  if (name !== '' && name.length <= LONGEST_NAME) return name;
  throw invalid(subject, `a string of 1 to ${LONGEST_NAME} characters`, value);
}
