import { invalid } from '../core/bounds.js';
import { bsonTypeOf } from '../core/loose-input.js';
import { GLOBAL_KEY } from '../stores/claim.js';
import { CompiledPolicy, type Resolvable } from './compiled-policy.js';
import { BadInputException } from './request.js';
import { type Allowance, claimFor, type Rule, type RuleClaim } from './rule.js';

const USER_FIELDS = ['id', 'sub', 'userId', '_id', 'uid'];

/**
 * `42` and `'42'` are one key, and so are an ObjectId and its text. Returns `undefined` for no key,
 * and `null` for what cannot be one.
 */
export function keyText(value: unknown): string | undefined | null {
  if (typeof value === 'string') return value === '' ? undefined : value;
  if (value === undefined || value === null) return undefined;
  if (typeof value === 'bigint' || Number.isFinite(value)) return `${value as number}`;
  return isObjectKey(value) ? keyText(textOf(value)) : null;
}

/** What the MongoDB driver gives for bytes, and for a 64-bit integer that no number can hold. */
interface BsonKey {
  readonly _bsontype: 'Binary' | 'Long';
  toString(encoding?: 'hex'): string;
}

type ObjectKey = ArrayBufferView | { toHexString(): unknown } | BsonKey;

/** JSON holds no bytes, function or class, so a client cannot send one. */
export function isObjectKey(value: NonNullable<unknown>): value is ObjectKey {
  if (ArrayBuffer.isView(value)) return true;
  if (typeof (value as { toHexString?: unknown }).toHexString === 'function') return true;
  const type = bsonTypeOf(value);
  return type === 'Binary' || type === 'Long';
}

function textOf(key: ObjectKey): string {
  if (ArrayBuffer.isView(key)) {
    return Buffer.from(key.buffer, key.byteOffset, key.byteLength).toString('hex');
  }
  if ('toHexString' in key) return String(key.toHexString());
  return key._bsontype === 'Binary' ? key.toString('hex') : key.toString();
}

/** The value is never shown, since it may be a secret. */
export function keyFromFunction(value: unknown, { name }: Rule): string | undefined {
  const key = keyText(value);
  if (key !== null) return key;
  throw new BadInputException(`The key for the rate limit "${name}" must be a string or a number`);
}

/** No user, no key. A user that cannot be told from others is a mistake in the app. */
export function keyOfUser(user: unknown, { scope }: Rule): string | undefined {
  if (user === undefined || user === null || user === false) return undefined;
  const key = idOfUser(user);
  if (key) return key;
  throw new TypeError(
    `${scope.place}: key: 'user' needs a string, a number or an ObjectId in user.id, user.sub ` +
      'or user.userId, or else in user._id or user.uid. Give a key function instead, such as ' +
      'key: ({ user }) => user?.email',
  );
}

export function idOfUser(user: unknown): string | undefined {
  const fields = (user ?? {}) as Record<string, unknown>;
  // The order is part of a budget's identity: text or a number goes before an ObjectId.
  return (
    plainKey(fields.id) ??
    plainKey(fields.sub) ??
    plainKey(fields.userId) ??
    USER_FIELDS.map((field) => keyText(fields[field])).find(Boolean) ??
    undefined
  );
}

function plainKey(value: unknown): string | undefined | null {
  return typeof value === 'object' ? undefined : keyText(value);
}

export interface AddressKeyer {
  /** An address as the guard would key it. Other text comes back as is. */
  addressKey(text: string): string;
}

/** The claims of a caller that is a bare key, or is left out. No function is asked. */
export function claimsOfKey(
  items: readonly Resolvable[],
  caller: unknown,
  addresses: AddressKeyer,
): RuleClaim[] {
  const text = keyText(caller);
  if (text === null) throw invalid('The caller', 'a string, a number or a request', caller);
  if (items.length === 1) return [claimOfKey(items[0], text, addresses)];
  return claimsOfSeveral(items, text, addresses);
}

/** What a bare key stands for on a limit. */
export function keyOn({ key }: Rule, text: string, addresses: AddressKeyer): string {
  return key === 'global' ? GLOBAL_KEY : key === 'ip' ? addresses.addressKey(text) : text;
}

function claimsOfSeveral(
  items: readonly Resolvable[],
  text: string | undefined,
  addresses: AddressKeyer,
): RuleClaim[] {
  const claims = items.map((item) => claimOfKey(item, text, addresses));
  let keyedBy: Rule['key'] | undefined;
  for (const { rule } of claims) {
    if (rule.key !== 'global' && (keyedBy ??= rule.key) !== rule.key)
      throw needsRequest(rule, 'its keys differ');
  }
  return claims;
}

function claimOfKey(
  rule: Resolvable,
  text: string | undefined,
  addresses: AddressKeyer,
): RuleClaim {
  if (rule instanceof CompiledPolicy) throw needsRequest(rule, 'it is a function');
  if (rule.asks) checkConstant(rule);
  if (text === undefined && rule.key !== 'global')
    throw new TypeError(`${rule.scope.place} needs a caller: a key or a request`);
  return claimFor(rule, rule as Allowance, keyOn(rule, text ?? '', addresses));
}

function checkConstant(rule: Rule): void {
  if (typeof rule.period === 'function') throw needsRequest(rule, 'a period is a function');
  if (typeof rule.amount === 'function' || typeof rule.burst === 'function') {
    throw needsRequest(rule, 'a limit is a function');
  }
}

function needsRequest({ scope }: Resolvable, reason: string): Error {
  return new TypeError(
    `${scope.place} needs a request, such as @Req() or { user }, because ${reason}`,
  );
}
