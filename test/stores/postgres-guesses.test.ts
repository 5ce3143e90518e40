import type { Policy } from 'nestjs-token-limiter';
import pg from 'pg';
import { expect, it, onTestFinished, vi } from 'vitest';
import { fakeClock } from '../support/app.js';
import { describeServers, startOn } from './support/backends.js';
import { POLICY, stall, startFragile } from './support/faults.js';
import { startProxy } from './support/proxy.js';

/** A small batch is first tried from the rows that its process saw last, in one statement. */

const TWO_LIMITS = [POLICY, { ...POLICY, key: 'global', limit: 1000 }] as const;
const IS_GUESS = /^SET LOCAL lock_timeout/;

describeServers(['PostgreSQL', 'PgBouncer'], (backend) => {
  async function startWatched(where: object, api: Policy, more?: object) {
    const clientOptions = { max: 1 };
    const app = await startOn({ ...where, clientOptions }, { policies: { api }, ...more });
    const connection = await app.client.connect();
    const send = connection.query.bind(connection);
    const sent: string[] = [];
    const hooks: { beforeGuess?: () => unknown } = {};
    vi.spyOn(connection, 'query').mockImplementation((sql: any, ...rest: any[]) => {
      sent.push(sql);
      if (IS_GUESS.test(sql)) hooks.beforeGuess?.();
      return send(sql, ...rest);
    });
    connection.release();

    const consume = (caller = 'ann', cost = 1) => app.limiter.tryConsume('api', caller, { cost });
    const tripsOf = async (call: () => Promise<unknown>) => {
      sent.length = 0;
      await call();
      return sent.length;
    };
    /** A guess can miss its millisecond, and then the call takes the long way. */
    const untilGuessed = (call: () => Promise<unknown> = () => app.limiter.peek('api', 'ann')) =>
      expect.poll(() => tripsOf(call), { interval: 1 }).toBe(1);
    return { ...app, consume, tripsOf, untilGuessed, sent, hooks };
  }

  it.each([
    ['one limit', POLICY],
    ['two limits', TWO_LIMITS],
  ])('admits and refuses in one round trip, with %s', async (_, policy) => {
    const large = [policy].flat().map((limit) => ({ ...limit, limit: 100_000 }));
    const { consume, untilGuessed, limiter } = await startWatched(backend.target(), large);
    let admitted = 0;
    await untilGuessed(() => (admitted++, consume()));
    await untilGuessed(async () => expect((await consume('ann', 100_000)).allowed).toBe(false));
    const { limits } = await limiter.peek('api', 'ann');
    expect(limits).toMatchObject(large.map(() => ({ remaining: 100_000 - admitted })));
  });

  it.each([
    ['a charge', (other: any) => other.consume('api', 'ann', { cost: 3 }), { remaining: 1 }],
    ['a reset', (other: any) => other.reset('api', 'ann'), { remaining: 9 }],
    ['a block', (other: any) => other.block('api', 'ann', '1m'), { allowed: false }],
  ])('sees %s by another process', async (_, change, expected) => {
    const where = backend.target();
    const [ours, other] = [await startWatched(where, POLICY), await startWatched(where, POLICY)];
    await ours.consume('ann', 5);
    await ours.untilGuessed();
    await change(other.limiter);
    expect(await ours.consume()).toMatchObject({ ...expected, degraded: false });
  });

  it('does not refuse from memory a caller whom another process has reset', async () => {
    const where = backend.target();
    const [ours, other] = [await startWatched(where, POLICY), await startWatched(where, POLICY)];
    await ours.consume('ann', 10);
    await ours.untilGuessed();
    await other.limiter.reset('api', 'ann');
    expect(await ours.consume()).toMatchObject({ allowed: true, remaining: 9 });
  });

  it('charges no limit twice when only one of them has changed', async () => {
    const where = backend.target();
    const ours = await startWatched(where, TWO_LIMITS);
    const other = await startWatched(where, TWO_LIMITS);
    await ours.consume();
    await ours.untilGuessed();
    await other.consume('bob');
    await ours.consume();
    const { limits } = await other.limiter.peek('api', 'ann');
    expect(limits).toMatchObject([{ remaining: 8 }, { remaining: 997 }]);
  });

  it('seldom guesses while processes take turns on a key', async () => {
    const where = backend.target();
    const policy = { ...POLICY, limit: 1000 };
    const apps = [await startWatched(where, policy), await startWatched(where, policy)];
    const takeTurns = async () => {
      for (let turn = 0; turn < 60; turn++) await apps[turn % 2].consume();
    };
    await takeTurns();
    await apps[0].tripsOf(takeTurns);
    expect(apps[0].sent.filter((sql) => IS_GUESS.test(sql)).length).toBeLessThanOrEqual(3);
  });

  it("never dates a charge before its call, by the server's clock", async () => {
    const where = backend.target();
    const { consume, client } = await startWatched(where, { ...POLICY, limit: 1000 });
    const now = 'SELECT floor(extract(epoch FROM clock_timestamp()) * 1000)::text AS time';
    for (let call = 0; call < 300; call++) {
      const [before] = (await client.query(now)).rows;
      await consume();
      const [{ data }] = (await client.query(`SELECT data FROM ${where.space} WHERE page = 0`))
        .rows;
      expect(JSON.parse(data)[1]).toBeGreaterThanOrEqual(Number(before.time));
    }
  });

  it('does not write under a transaction that has read the key', async () => {
    const where = backend.target();
    const [ours, other] = [await startWatched(where, POLICY), await startWatched(where, POLICY)];
    await ours.consume();
    await other.limiter.peek('api', 'ann');
    await ours.untilGuessed();
    const holder = new pg.Client(backend.server.url);
    await holder.connect();
    onTestFinished(() => holder.end());
    await holder.query(other.sent.find((sql) => sql.includes('BEGIN'))!);
    const stored = async () => (await holder.query(`SELECT data FROM ${where.space}`)).rows;
    const before = await stored();

    ours.sent.length = 0;
    const waiting = ours.consume();
    await expect.poll(() => ours.sent.length).toBeGreaterThan(1);
    expect(await stored()).toEqual(before);
    await holder.query('COMMIT');
    expect(await waiting).toMatchObject({ remaining: 8, degraded: false });
  });

  it('decides again when its guess at the time has gone stale on the way', async () => {
    const app = await startWatched(backend.target(), { ...POLICY, limit: 1, window: '1s' });
    await app.untilGuessed(() => app.consume());
    app.hooks.beforeGuess = () => stall(1050);
    expect(await app.consume()).toMatchObject({ allowed: true });
  });

  it('settles a charge that travelled in a batch too large to be remembered', async () => {
    const bucket = { ...POLICY, limit: 100, algorithm: 'token-bucket' } as const;
    const { limiter, states } = await startWatched(backend.target(), bucket, { clock: () => 0 });
    const reserve = (caller: string | number) => limiter.reserve('api', caller, { cost: 10 });
    await reserve('ann');
    const [held] = await Promise.all(['ann', ...Array(20).keys()].map(reserve));
    await held.settle(1);
    expect(states()).toEqual([]);
    expect(await limiter.peek('api', 'ann')).toMatchObject({ remaining: 89, degraded: false });
  });

  it('notices a refund that another process made to an old page', async () => {
    const clock = fakeClock();
    const where = backend.target();
    const policy = { ...POLICY, limit: 100 };
    const ours = await startWatched(where, policy, { clock: clock.read });
    const other = await startWatched(where, policy, { clock: clock.read });
    const held = await other.limiter.reserve('api', 'ann', { cost: 10 });
    for (clock.now = 1; clock.now <= 40; clock.now++) await ours.consume();
    const ask = () => ours.limiter.peek('api', 'ann', { cost: 65 });
    await ours.untilGuessed(ask);
    expect((await ask()).retryAfterMs).toBe(3_600_000 + 5 - clock.now);
    await held.cancel();
    await other.consume('ann', 10);
    expect((await ask()).retryAfterMs).toBe(3_600_000 + 15 - clock.now);
  });
});

describeServers(['PostgreSQL'], (backend) => {
  it('charges once when the reply to a guess is lost', async () => {
    const proxy = await startProxy(backend.server.port);
    const policies = { api: { ...POLICY, limit: 100_000 } };
    const app = await startFragile(backend.target({ port: proxy.port }), { policies });
    let answered = 0;
    proxy.at(/lock_timeout = \d+; UPDATE/, () => 'lose-reply');
    while (!(await app.consume()).degraded) answered++;
    await app.recovery();
    expect([answered, answered + 1]).toContain(100_000 - (await app.peek()).remaining);
  });
});
