import { bsonTypeOf } from '../core/loose-input.js';
import { BadInputException } from './request.js';
import type { Rule } from './rule.js';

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
