import { describe, expect, it, vi } from 'vitest';
import { type Budget, Claim } from '../../lib/stores/claim.js';
import { Call } from '../../lib/stores/shared/driver.js';
import { Failure } from '../../lib/stores/shared/failure.js';
import { Fallback } from '../../lib/stores/shared/fallback.js';
import { HeldKey } from '../../lib/stores/shared/held-key.js';
import { LastHeard } from '../../lib/stores/shared/last-heard.js';
import { Outbox } from '../../lib/stores/shared/outbox.js';
import { HOUR, proceed, START } from './support.js';

/** These take the classes themselves, since 50,000 calls would take seconds. */
const BOUND = 50_000;

const BUDGET: Budget = {
  id: 'api',
  algorithm: 'sliding-window',
  windowMs: HOUR,
  holdsSlots: false,
};

const claimOf = (fields: Partial<Claim> = {}, limit = 10) =>
  Object.assign(new Claim({ dryRun: false, onStoreError: 'local' }, BUDGET, 'ann', limit), fields);

describe('the keys that a process has heard of', () => {
  it('leave out those that an outage would not need', () => {
    const heard = new LastHeard();
    const strict = claimOf({
      used: 1,
      inUseMs: HOUR,
      rule: { dryRun: false, onStoreError: 'deny' },
    });
    heard.hear([claimOf(), strict], ['empty', 'strict'], START);
    expect([heard.find('empty'), heard.find('strict')]).toEqual([undefined, undefined]);
  });

  it('are forgotten by the least share in use, the oldest first and blocked ones last', () => {
    const heard = new LastHeard();
    const hear = (name: string, fields: Partial<Claim>, limit?: number) =>
      heard.hear([claimOf({ inUseMs: HOUR, ...fields }, limit)], [name], START - 1);
    const local = (name: string) => heard.findOrAdd(name).open(claimOf(), START).tally;
    hear('blocked', { blockedMs: HOUR });
    hear('spent', { used: 9 });
    hear('overrun', { used: 1000 });
    local('blocked locally').blockedUntil = START + 1;
    local('spent locally').charge(START, 10, 9);
    const kept = ['blocked', 'spent', 'overrun', 'blocked locally', 'spent locally'];
    const flood = Array.from({ length: BOUND - 9 }, (_, at) => String(at));
    const once = claimOf({ used: 1, inUseMs: HOUR }, 1);
    heard.hear(
      flood.map(() => once),
      flood,
      START,
    );
    hear('light', { used: 100 }, 1000);
    hear('past', { used: 10, inUseMs: 1 });
    hear('unblocked', { blockedMs: 1 });
    local('idle');
    const dropped = ['light', 'past', 'unblocked', 'idle'];
    const known = (names: string[]) => names.filter((name) => heard.find(name));
    expect(known(dropped)).toEqual(dropped);

    heard.hear([once], ['new'], START);
    expect(known([...kept, ...dropped, 'new'])).toEqual([...kept, 'new']);
    const left = known(flood);
    expect([left[0], left.length]).toEqual([String(BOUND / 4 - 4), flood.length - BOUND / 4 + 4]);
  });
});

it.each(['charge', 'settle'] as const)('keeps to that bound on a local %s', (operation) => {
  const heard = new LastHeard();
  const trim = vi.spyOn(heard, 'trim');
  const fallback = new Fallback(heard, { owe() {} } as unknown as Outbox, () => START);
  const corrects = { epoch: 1, mark: 0, time: START, amount: 1, local: 'private' } as const;
  const call = new Call(operation, [claimOf({ corrects })], ['ann']);
  if (operation === 'settle') fallback.refundLocalCharges(call);
  else fallback.answer(call, new Failure('away', new Error('down')));
  expect(trim).toHaveBeenCalledWith(START);
});

it('merges the costs of a busy key into 16 spans of its window', () => {
  const key = new HeldKey(claimOf());
  for (let time = START; time < START + 3 * HOUR; time += 1000) key.owe(1, time, time);
  expect(key.debts).toHaveLength(17);
});

describe('the outbox', () => {
  const refundOf = (cost: number) =>
    claimOf({ cost, corrects: { epoch: 1, mark: 0, time: START, amount: 1 } });

  function start() {
    const world = {
      now: START,
      isUp: false,
      lost: [] as number[],
      answers: [] as ((failure?: Failure) => void)[],
    };
    const outbox = new Outbox(
      { isUp: () => world.isUp, send: () => new Promise((answer) => world.answers.push(answer)) },
      () => world.now,
      { wentDown: vi.fn(), cameUp: vi.fn(), correctionLost: (_, cost) => world.lost.push(cost) },
    );
    return { world, outbox, claim: claimOf() };
  }

  it('holds so many keys, and makes room at most once a second', () => {
    const { world, outbox, claim } = start();
    for (let key = 1; key < BOUND; key++) outbox.block(claim, String(key), START + 1);
    outbox.owe(claim, 'last', 1, START);
    outbox.owe(claim, 'last', 2, START);
    outbox.owe(claim, 'further', 3, START);
    outbox.block(claim, 'further', START + HOUR);
    world.now += 999;
    outbox.owe(claim, 'further', 4, START);
    world.now += 1;
    outbox.owe(claim, 'further', 5, START);
    expect(world.lost).toEqual([3, 0, 4]);
    expect(outbox.waitingNames()).toEqual(['last', 'further']);
  });

  it('holds so many refunds', () => {
    const { world, outbox } = start();
    for (let refund = 0; refund <= BOUND; refund++) outbox.correct(refundOf(1), 'ann');
    expect(world.lost).toEqual([-1]);
    void outbox.deliver('ann');
    outbox.correct(refundOf(1), 'bob');
    expect(world.lost).toEqual([-1]);
    expect(outbox.waitingNames()).toEqual(['bob']);
  });

  it('sends nothing to a node that is down, and nothing that has run out', async () => {
    const { world, outbox, claim } = start();
    outbox.block(claim, 'ann', START + 1);
    outbox.block(claim, 'bob', START + 2);
    await outbox.drain();
    Object.assign(world, { now: START + 1, isUp: true });
    void outbox.drain();
    await proceed();
    expect(world.answers).toHaveLength(1);
  });

  it('delivers 256 keys at a time', async () => {
    const { world, outbox, claim } = start();
    world.isUp = true;
    for (let key = 0; key < 300; key++) outbox.owe(claim, String(key), 1, START);
    await proceed();
    expect(world.answers).toHaveLength(256);
    for (const answer of world.answers.splice(0)) answer();
    await proceed();
    expect(world.answers).toHaveLength(44);
  });

  it('reports once what is on its way at shutdown, and what comes later', async () => {
    const { world, outbox, claim } = start();
    world.isUp = true;
    outbox.owe(claim, 'ann', 5, START);
    outbox.block(claim, 'ann', START + 1);
    outbox.correct(refundOf(1), 'ann');
    outbox.correct(refundOf(0), 'ann');
    await proceed();
    outbox.close();
    for (const answer of world.answers) answer(new Failure('away', new Error('closed')));
    await proceed();
    outbox.owe(claim, 'bob', 7, START);
    expect(world.lost).toEqual([5, 0, -1, 7]);
  });
});
