import { allowedRequests } from 'nestjs-token-limiter/core';
import { expect, it } from 'vitest';
import { Model, seededRandom } from '../support/model.js';

it('admits what fits the rolling window, and charges no refusal', () => {
  expect(
    allowedRequests(
      [
        ['r1', 0, 50],
        ['r2', 5, 60],
        ['r3', 8, 40],
        ['r4', 20, 30],
      ],
      10,
      100,
    ),
  ).toEqual(['r1', 'r3', 'r4']);
  expect(
    allowedRequests(
      [
        ['a', 0, 60],
        ['b', 1, 60],
      ],
      10,
      100,
    ),
  ).toEqual(['a']);
  expect(allowedRequests([], 10, 100)).toEqual([]);
});

it('is not misled by binary fractions, and counts below the millisecond', () => {
  expect(
    allowedRequests(
      [
        ['a', 0.1, 1],
        ['b', 0.3, 1],
      ],
      0.2,
      1,
    ),
  ).toEqual(['a', 'b']);
  expect(
    allowedRequests(
      [
        ['a', 1_700_000_000.0004, 1],
        ['b', 1_700_000_001.0003, 1],
      ],
      1,
      1,
    ),
  ).toEqual(['a']);
});

it('agrees with the model on a long replay', () => {
  const random = seededRandom(3);
  const model = new Model('sliding-window', 4000, 200);
  let time = 0;
  const requests = Array.from(
    { length: 3000 },
    (_, id) => [id, (time += random(3)), random(60)] as const,
  );
  const expected = requests.filter(
    ([, now, cost]) => model.fits(now, cost) && model.charge(now, cost),
  );
  expect(expected.length).toBeLessThan(requests.length);
  expect(allowedRequests(requests, 200, 4000)).toEqual(expected.map(([id]) => id));
});

it.each([
  [
    [
      ['a', 5, 200],
      ['b', 4, 1],
    ],
    /Request 'b' \(index 1\): its timestamp 4 is out of order, after 5/,
  ],
  [[['a', 0, -1]], /Request 'a'.*token count/],
  [[['a', '0', 1]], /Request 'a'.*timestamp/],
  [[['a', Date.UTC(2027, 0), 1]], /number of seconds/],
  [[null], /index 0.*\[id, timestampSeconds, tokens\]/],
  ['abc', /requests must be a list/],
])('names what is wrong with %j', (requests, message) => {
  expect(() => allowedRequests(requests, 10, 100)).toThrow(message);
});

it('refuses a bad window or budget', () => {
  expect(() => allowedRequests([], 0, 100)).toThrow(/windowSeconds/);
  expect(() => allowedRequests([], 10, -1)).toThrow(/budget/);
});
