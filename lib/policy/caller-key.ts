import { BadInputException } from './bad-input.exception.js';
import type { Rule } from './rule.js';

/** `42` and `'42'` are one key. Gives `undefined` for no key, and `null` for what cannot be one. */
export function keyText(value: unknown): string | undefined | null {
  if (typeof value === 'string') return value === '' ? undefined : value;
  if (value === undefined || value === null) return undefined;
  return typeof value === 'bigint' || Number.isFinite(value) ? `${value as number}` : null;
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
  const { id, sub, userId } = user as Record<string, unknown>;
  const key = keyText(id) ?? keyText(sub) ?? keyText(userId);
  if (typeof key === 'string') return key;
  throw new TypeError(
    `${scope.place}: key: 'user' needs a string or number in user.id, user.sub or user.userId. ` +
      'Give a key function instead, such as key: ({ user }) => user?.email',
  );
}
