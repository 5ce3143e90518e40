import { contender, type Group, type Row } from '../harness/row.js';

const history: Group = {
  title: 'A key with 100,000 live charges',
  note:
    'The time of one call on a sliding window where a charge expires as each new one comes. The ' +
    'refused cost is half the limit, and the settled charge lies in the middle of the window.',
  warmUps: 5,
  rounds: 9,
  rows: (['memory', 'redis', 'postgres'] as const).flatMap((store) =>
    ['admit', 'refuse', 'settle'].map((metric): Row => ({
      name: `history/${store}/${metric}`,
      unit: 'time',
      metric,
      ours: contender('ours', 'history', { store, charges: 100_000 }),
      peers: [contender('a key with 10', 'history', { store, charges: 10 })],
      goal: { ratio: 3 },
      needs: store === 'memory' ? undefined : store,
    })),
  ),
};

const replay: Group = {
  title: '`allowedRequests`',
  note: 'The time of one call on 10 million requests.',
  warmUps: 1,
  rounds: 5,
  rows: [
    {
      name: 'replay',
      unit: 'time',
      ours: contender('ours', 'replay', { count: 10_000_000 }),
      peers: [contender('1 million requests', 'replay', { count: 1_000_000 })],
      goal: { ratio: 12 },
    },
  ],
};

const pauses: Group = {
  title: 'Longest pause at a million keys',
  note:
    'The longest call or timer callback while a limiter grows to a million keys, takes 600,000 ' +
    'more, and frees them all, less any garbage collection within it. `collector` is the longest ' +
    'such collection.',
  warmUps: 0,
  rounds: 3,
  rows: (['token-bucket', 'sliding-window'] as const).flatMap((algorithm) =>
    ['growing', 'evicting', 'freeing', 'collector'].map((metric): Row => ({
      name: `pauses/${algorithm}/${metric}`,
      unit: 'time',
      metric,
      ours: contender('ours', 'pauses', { algorithm }),
      goal: metric === 'collector' ? undefined : { atMost: 10 },
    })),
  ),
};

export const scale = [history, replay, pauses];
