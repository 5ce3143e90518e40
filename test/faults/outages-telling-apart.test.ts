import { setImmediate, setTimeout as sleep } from 'node:timers/promises';
import pg from 'pg';
import { expect, it, onTestFinished, vi } from 'vitest';
import { type Backend, describeServers, startOn, type Target } from '../stores/support/backends.js';
import { POLICY, startBehindLink, startFragile } from '../stores/support/faults.js';
import { startProxy } from '../stores/support/proxy.js';

const UNAVAILABLE = { status: 503 };
const CALLERS = Array.from({ length: 30 }, (_, index) => `caller-${index}`);

/** Overwrites every key that a target holds so far. */
async function damage({ kind, server }: Backend, { space }: Target, value: string) {
  if (kind === 'PostgreSQL') {
    await server.query(`UPDATE ${space} SET data = $1 WHERE key <> 'check'`, [value]);
    return;
  }
  for (const key of await server.command('KEYS', `${space}*`)) {
    if (!/lane|pages/.test(key)) await server.command('SET', key, value);
  }
}

/** Keeps every statement on a table waiting, as a migration would, until it is released. */
async function lockTable({ server }: Backend, { space }: Target) {
  const client = new pg.Client(server.url);
  await client.connect();
  onTestFinished(() => client.end());
  await client.query(`BEGIN; LOCK TABLE ${space}`);
  return () => client.query('COMMIT');
}

describeServers(['Redis', 'Redis 6', 'PostgreSQL'], (backend) => {
  const laterFormat = backend.kind === 'PostgreSQL' ? '[99,0,0,0,0,0,0,0]' : 'c'.repeat(120);

  it.each([
    ['is truncated', '[1,'],
    ['has a later format', laterFormat],
  ])('gives a 503 to only the caller whose key %s, until it is reset', async (_, value) => {
    const where = backend.target();
    const { limiter, consume, changes, logs } = await startFragile(where);
    await consume();
    await damage(backend, where, value);
    for (let round = 1; round <= 3; round++) {
      const [own, ...others] = await Promise.allSettled(
        ['ann', ...CALLERS].map((id) => consume(id)),
      );
      expect(own).toMatchObject({ reason: UNAVAILABLE });
      expect(others).toMatchObject(
        CALLERS.map(() => ({ value: { remaining: 10 - round, degraded: false } })),
      );
    }
    expect(changes).toEqual([]);
    expect(logs.error).toEqual([expect.stringContaining('cannot read a key')]);
    await limiter.reset('api', 'ann');
    expect(await consume()).toMatchObject({ remaining: 9, degraded: false });
  });

  it.each([{ dryRun: true }, { onStoreError: 'allow' }] as const)(
    'enforces the other limits of a call whose bad key has %o',
    async (lenience) => {
      const where = backend.target();
      const policies = { api: { ...POLICY, limit: 1 }, lenient: { ...POLICY, ...lenience } };
      const { limiter } = await startFragile(where, { policies });
      await limiter.consume('lenient', 'ann');
      await damage(backend, where, '[1,');
      expect(await limiter.consume('lenient', 'ann')).toMatchObject({ degraded: true });
      expect(await limiter.tryConsume(['api', 'lenient'], 'ann')).toMatchObject({ allowed: true });
      expect(await limiter.tryConsume(['api', 'lenient'], 'ann')).toMatchObject({ allowed: false });
    },
  );

  it('settles the keys that it can read, and reports the other', async () => {
    const where = backend.target();
    const { limiter, changes } = await startFragile(where, {
      policies: { api: POLICY, other: POLICY },
    });
    const list = async () =>
      backend.kind === 'PostgreSQL'
        ? (await backend.server.query(`SELECT key FROM ${where.space}`)).map(({ key }: any) => key)
        : backend.server.command('KEYS', `${where.space}*`);
    const before = await list();
    await limiter.consume('api', 'ann');
    const key = (await list()).find((name: string) => !before.includes(name) && !/lane/.test(name));
    const reservation = await limiter.reserve(['api', 'other'], 'ann', { cost: 6 });
    await (backend.kind === 'PostgreSQL'
      ? backend.server.query(`UPDATE ${where.space} SET data = '[1,' WHERE key = $1`, [key])
      : backend.server.command('SET', key, '[1,'));
    await reservation.settle(2);
    expect(await limiter.usage('other', 'ann')).toMatchObject([{ used: 2 }]);
    expect(changes).toEqual([
      { type: 'correction-lost', policy: 'api', key: 'ann', cost: -4, fate: 'dropped' },
    ]);
  });

  it('tells in health() how the store is now, without a call having failed', async () => {
    const { limiter, link, states } = await startBehindLink(backend.target());
    expect(await limiter.health()).toEqual({ up: true });
    link.stall();
    expect(await limiter.health()).toMatchObject({
      up: false,
      error: { message: expect.stringContaining('no answer for 1000 ms') },
    });
    link.restore();
    expect(await limiter.health()).toEqual({ up: true });
    expect(states()).toEqual([]);
  });
});

describeServers(['PostgreSQL'], (backend) => {
  it('never bypasses a store that is only slow, and delivers a settle afterwards', async () => {
    const where = backend.target();
    const { limiter, consume, changes, logs } = await startFragile(where, {
      storeTimeout: '400ms',
      policies: {
        api: POLICY,
        trial: { ...POLICY, dryRun: true },
        lenient: { ...POLICY, onStoreError: 'allow' },
      },
    });
    const reservation = await limiter.reserve('api', 'ann', { cost: 6 });
    const release = await lockTable(backend, where);
    const results = await Promise.allSettled([
      consume(),
      limiter.consume('trial', 'ann'),
      limiter.consume('lenient', 'ann'),
      reservation.settle(2),
    ]);
    await release();
    expect(results).toMatchObject([
      { reason: UNAVAILABLE },
      { value: { degraded: true } },
      { value: { degraded: true } },
      { status: 'fulfilled' },
    ]);
    expect(await limiter.usage('api', 'ann')).toMatchObject([{ used: 2 }]);
    expect(changes).toEqual([]);
    expect(logs.warn).toEqual([expect.stringContaining('10 times storeTimeout')]);
  });

  it('clears a backlog of many keys in larger batches', async () => {
    const { consume, client } = await startFragile(backend.target(), { storeTimeout: '20s' });
    let transactions = 0;
    client.on('acquire', () => transactions++);
    await Promise.all(Array.from({ length: 3200 }, (_, caller) => consume(`caller-${caller}`)));
    expect(transactions).toBeLessThan(25);
  });

  it('decides none of 150,000 calls at once locally', { timeout: 120_000 }, async () => {
    const { limiter, consume, changes } = await startFragile(backend.target());
    await limiter.consume('api', 'ann', { cost: 10 });
    const outcomes = await Promise.all(
      Array.from({ length: 150_000 }, (_, call) =>
        consume(call % 10 === 0 ? 'ann' : `caller-${call}`).then(
          ({ allowed, degraded }) =>
            degraded ? 'local' : allowed === (call % 10 !== 0) && 'right',
          ({ status }) => status === 503 && 'right',
        ),
      ),
    );
    expect(new Set(outcomes)).toEqual(new Set(['right']));
    expect(changes).toEqual([]);
  });

  it('is back soon after a server that took connections in silence', async () => {
    const { consume, link, comeBack } = await startBehindLink(backend.target(), {
      storeTimeout: '500ms',
    });
    link.swallow();
    expect(await consume()).toMatchObject({ remaining: 9, degraded: true });
    await sleep(1000);
    await comeBack();
    expect(await consume()).toMatchObject({ remaining: 8, degraded: false });
    // The pool would not end while it waits for those connections.
    link.drop();
  });

  it('is back after a reset connection, where a call takes longer than storeTimeout', async () => {
    const { consume, link, recovery } = await startBehindLink(backend.target(), {
      storeTimeout: '500ms',
    });
    await consume();
    link.delay(280);
    link.at(/BEGIN/, () => 'lose-request');
    expect(await consume()).toMatchObject({ remaining: 8, degraded: true });
    await recovery();
    await expect.poll(() => consume('bob')).toMatchObject({ degraded: false });
  });

  it('holds up start-up for 2 s at most when the server is silent', async () => {
    const link = await startProxy(backend.server.port);
    link.stall();
    // With a storeTimeout of an hour, only the other bound can end the wait.
    const { limiter, logs } = await startOn(backend.target({ port: link.port }), {
      storeTimeout: '1h',
      policies: { api: POLICY },
    });
    link.restore();
    expect(await limiter.consume('api', 'ann')).toMatchObject({ degraded: false });
    expect(logs.error).toEqual([]);
  });

  it('logs an outage again each minute, and emits it once', async () => {
    vi.useFakeTimers({ toFake: ['hrtime'] });
    onTestFinished(() => void vi.useRealTimers());
    const { limiter, goDown, logs, states } = await startBehindLink(backend.target());
    await goDown();
    for (const ms of [59_000, 1000, 59_000, 1000]) {
      vi.advanceTimersByTime(ms);
      expect(await limiter.health()).toMatchObject({ up: false });
    }
    expect(logs.error).toEqual([
      expect.stringContaining('PostgreSQL is down'),
      expect.stringContaining('still down after 1 min'),
      expect.stringContaining('still down after 2 min'),
    ]);
    expect(states()).toEqual(['store-down']);
  });
});

describeServers(['Cluster'], (backend) => {
  it('is healthy only while every node is', async () => {
    const { limiter } = await startFragile(backend.target());
    await backend.server.nodes[2].freeze();
    const health = await limiter.health();
    backend.server.nodes[2].thaw();
    expect(health).toMatchObject({ up: false });
    await expect.poll(() => limiter.health()).toEqual({ up: true });
  });

  it('holds up only the calls of a slot that is slow to move', async () => {
    const { nodes } = backend.server;
    const where = backend.target();
    const policies = { api: { ...POLICY, limit: 1000 } };
    const { consume, peek, changes } = await startFragile(where, { policies, storeTimeout: '20s' });
    await consume('ann');
    const keys = await Promise.all(
      nodes.map(async (node: any) =>
        (await node.command('KEYS', `${where.space}*`)).find((key: string) => !/lane/.test(key)),
      ),
    );
    const at = keys.findIndex(Boolean);
    const [from, to] = [nodes[at], nodes[(at + 1) % nodes.length]];
    const slot = await from.command('CLUSTER', 'KEYSLOT', keys[at]);
    const [fromId, toId] = await Promise.all([from, to].map((n) => n.command('CLUSTER', 'MYID')));
    await to.command('CLUSTER', 'SETSLOT', slot, 'IMPORTING', fromId);
    await from.command('CLUSTER', 'SETSLOT', slot, 'MIGRATING', toId);

    let answered = 0;
    const waiting = [];
    // Each turn makes a batch, and these are more than a node may have in flight.
    for (let turn = 0; turn < 300; turn++, await setImmediate()) {
      waiting.push(consume('ann').then(() => answered++));
    }
    await Promise.all(CALLERS.map((caller) => consume(caller)));
    expect(answered).toBe(0);

    for (const key of await from.command('CLUSTER', 'GETKEYSINSLOT', slot, 1000)) {
      await from.command('MIGRATE', to.host, to.port, key, 0, 5000);
    }
    for (const node of new Set([to, from, ...nodes])) {
      await node.command('CLUSTER', 'SETSLOT', slot, 'NODE', toId);
    }
    await Promise.all(waiting);
    expect(await peek()).toMatchObject({ remaining: 699, degraded: false });
    expect(changes).toEqual([]);
  });
});
