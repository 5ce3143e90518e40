import { contender, type Group, type Row } from '../harness/row.js';
import { APIS } from '../methods/llm-pieces.js';
import { called, type Calling } from './contenders.js';

const PLACES: Record<string, Partial<Calling>> = {
  memory: {},
  redis: { store: 'redis', callers: 64 },
};

/** A row in memory and on Redis, each with 10 keys and with 10,000. */
function smallAndLarge(
  name: string,
  rowOf: (traffic: Calling) => Omit<Row, 'name' | 'needs'>,
): Row[] {
  return Object.entries(PLACES).flatMap(([place, traffic]) =>
    [10, 10_000].map((keys): Row => ({
      ...rowOf({ ...traffic, keys, kind: 'user-id', isRandom: true }),
      name: `${name}/${place}/${keys}`,
      needs: traffic.store && 'redis',
    })),
  );
}

const quotas: Group = {
  title: 'Quotas',
  note:
    'The time of an admitted `tryConsume` on a monthly quota, for 10 or 10,000 customers in random ' +
    'order, each with an amount, an anchor and a zone of their own. The fixed window has the same ' +
    'customers, amounts and `onStoreError`. Redis has 64 callers.',
  warmUps: 3,
  rounds: 5,
  turns: 4,
  starts: 2,
  rows: smallAndLarge('quota', (traffic) => ({
    unit: 'time',
    ours: called('customers', { ...traffic, work: 'quota' }),
    peers: [{ ...called('customers', traffic), label: 'our fixed window' }],
    goal: { ratio: 1.3 },
  })),
};

const RELEASE = { label: '0.2.0', commit: 'e330568' };

const HOLD_WORK: [name: string, work: Partial<Calling>, ratio: number][] = [
  ['reserve-settle', { isQuota: true, work: 'reserve-settle' }, 2],
  ['charge', { isQuota: true }, 1.3],
  ['window-reserve-settle', { work: 'reserve-settle' }, 1],
  ['window-charge', {}, 1],
];

function besideRelease(name: string, traffic: Calling, ratio?: number, processes?: number): Row {
  const of = (label: string, more?: object) => {
    const setup = { ...traffic, ...more, limiter: 'version' } as const;
    return processes
      ? contender(label, 'processes', { ...setup, processes })
      : contender(label, 'throughput', setup);
  };
  return {
    name,
    unit: 'time',
    ours: of('ours'),
    peers: [of(RELEASE.label, { commit: RELEASE.commit })],
    goal: ratio ? { ratio } : undefined,
    needs: traffic.store as Row['needs'],
  };
}

const holds: Group = {
  title: 'Holds, beside the release that had none',
  note:
    'The time of a call from 64 callers, on 1,000 keys in random order or on one. It is a reserve ' +
    'and its settle, or a plain charge, on a monthly quota or a sliding window. In memory there is ' +
    'one caller. 1 ms away, four processes have 16 callers and 250 keys each.',
  warmUps: 8,
  rounds: 9,
  starts: 2,
  rows: [
    ...(['redis', 'postgres'] as const).flatMap((store) =>
      Object.entries({ many: 1000, hot: 1 }).flatMap(([spread, keys]) =>
        HOLD_WORK.map(([name, work, ratio]) => {
          const traffic = { store, keys, callers: 64, isRandom: true, ...work };
          return besideRelease(`holds/${store}/${spread}/${name}`, traffic, ratio);
        }),
      ),
    ),
    ...HOLD_WORK.slice(0, 2).flatMap(([name, work]) => [
      besideRelease(`holds/memory/many/${name}`, { keys: 1000, isRandom: true, ...work }),
      besideRelease(
        `holds/postgres_away/many/${name}`,
        { store: 'postgres_away', keys: 250, callers: 16, ...work },
        undefined,
        4,
      ),
    ]),
  ],
};

const calls: Group = {
  title: 'Corrections, lists of policies and fair waiting',
  note:
    'Calls a second on 10 or 10,000 keys in random order. Redis has 64 callers. In `corrections` a ' +
    'call is a `recordUsage` and a `refund`, each with a new id. In `policy-list` it names a list of ' +
    'policies with one limit each. In `waiting`, 1,000 or 10,000 calls wait for one slot.',
  warmUps: 3,
  rounds: 7,
  turns: 2,
  rows: [
    ...smallAndLarge('corrections', (traffic) => ({
      unit: 'rate',
      ours: called('service', { ...traffic, work: 'corrections-with-ids' }),
      peers: [called('service', { ...traffic, work: 'corrections' }, 'without ids')],
    })),
    ...smallAndLarge('policy-list', (traffic) => ({
      unit: 'rate',
      ours: called('service', { ...traffic, work: 'four-policies' }),
      peers: [called('service', { ...traffic, work: 'four-limits' }, 'one policy of four limits')],
    })),
    ...[
      { keys: 10, callers: 1000 },
      { keys: 10, callers: 10_000 },
      { keys: 10_000, callers: 10_000 },
    ].map((traffic): Row => ({
      name: `waiting/${traffic.callers}/${traffic.keys}-tenants`,
      unit: 'rate',
      ours: called('service', { ...traffic, work: 'fair-queue' }),
      peers: [called('service', { ...traffic, keys: 1, work: 'fair-queue' }, 'one tenant')],
    })),
  ],
};

const llm: Group = {
  title: 'Metering and estimating',
  note:
    'The time that `track` adds to each item of a stream, which extends its reservation as it ' +
    'goes, and the time of `costOf` on a conversation of short messages and tool calls.',
  warmUps: 1,
  rounds: 5,
  rows: [
    ...APIS.map((meter): Row => ({
      name: `llm/meter/${meter}`,
      unit: 'time',
      ours: contender('ours', 'llm', { meter }),
      goal: { atMost: 0.002 },
    })),
    {
      name: 'llm/estimate/10-mb',
      unit: 'time',
      ours: contender('ours', 'llm', { estimateBytes: 1e7 }),
      peers: [contender('a request of 1 MB', 'llm', { estimateBytes: 1e6 })],
      goal: { ratio: 12 },
    },
  ],
};

export const features = [quotas, holds, calls, llm];
