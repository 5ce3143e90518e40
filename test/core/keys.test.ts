import { createHash } from 'node:crypto';
import { createLimiter } from 'nestjs-token-limiter/core';
import { expect, it } from 'vitest';

it('never lets two different keys share a budget', () => {
  const long = 'x'.repeat(5000);
  const digest = createHash('sha256').update(`=${long}`).digest('base64url');
  const odd = [
    '',
    ' ',
    '__proto__',
    'constructor',
    '"',
    "'",
    'a\r\nb',
    '{a}',
    '\0',
    '\0\0',
    'é',
    'e\u0301',
    '日本',
    '\ud800',
    '\ud801',
    '\ufffd',
    'A',
    'a',
  ];
  const keys = [...odd, ...odd.map((end) => `${long}!${end}`), long, digest, `\0${digest}`];
  const limiter = createLimiter('sliding-window', 1, 1000);
  expect(keys.filter((key) => limiter.allow(key, 0))).toEqual(keys);
  expect(keys.filter((key) => limiter.allow(key, 0))).toEqual([]);
});
