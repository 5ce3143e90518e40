import type { Group, Row } from '../harness/row.js';
import type { ServerName } from '../harness/servers.js';
import type { LimiterSetup } from '../limiters/subject.js';
import { ALGORITHMS, called } from './contenders.js';

type Clients = Record<string, LimiterSetup['client']>;

function rowsOf(
  store: ServerName,
  callers: number,
  clients: Clients,
  goals: [counters: number, slidingWindow: number],
): Row[] {
  return Object.entries({ hot: 1, many: 1000 }).flatMap(([spread, keys]) =>
    ALGORITHMS.map((algorithm) => ({
      name: `${store}/${callers}/${spread}/${algorithm}`,
      unit: 'rate',
      ours: called('service', { store, callers, keys, algorithm }),
      peers: Object.entries(clients).map(([detail, client]) =>
        called('flexible', { store, callers, keys, client }, detail),
      ),
      goal: { ratio: goals[algorithm === 'sliding-window' ? 1 : 0] },
      needs: store,
    })),
  );
}

const REDIS_CLIENTS: Clients = {
  ioredis: 'ioredis',
  'ioredis with auto-pipelining': 'ioredis-pipelined',
  'node-redis': 'node-redis',
};

const TRAFFIC = 'Admitted calls a second from 64 callers or 1, on one hot key or on 1,000.';

export const stores: Group[] = [
  {
    title: 'Redis',
    note:
      `${TRAFFIC} Ours is on ioredis with default settings. The peer is on the best of ioredis, ` +
      'ioredis with auto-pipelining, and node-redis.',
    warmUps: 12,
    rounds: 11,
    rows: [
      ...rowsOf('redis', 64, REDIS_CLIENTS, [3, 2]),
      ...rowsOf('redis', 1, REDIS_CLIENTS, [0.9, 0.9]),
    ],
  },
  {
    title: 'PostgreSQL',
    note:
      `${TRAFFIC} Ours has a pool of 10, the default. With 64 callers the peer has the best of ` +
      'a pool of 2, 10 and 32.',
    warmUps: 12,
    rounds: 11,
    rows: [
      ...rowsOf('postgres', 64, { 'pool of 2': 2, 'pool of 10': 10, 'pool of 32': 32 }, [3, 2]),
      ...rowsOf('postgres', 1, { 'pool of 10': 10 }, [1, 1]),
    ],
  },
];
