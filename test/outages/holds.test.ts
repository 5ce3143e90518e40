import type { ChargeEvent, Limit, RateLimitOptions } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { DAY, HOUR, POLICY, proceed, runTimers, skip, startPair, UNAVAILABLE } from './support.js';

const BALANCE = { key: 'user', limit: 100, period: 'lifetime' } as const;

/** By the server's clock, which the fake timers move. */
async function start(api: Limit | Limit[] = BALANCE, more: RateLimitOptions = {}) {
  const pair = await startPair({ api }, { clock: undefined, ...more });
  const { limiter, backend, stored } = pair;
  const charges: ChargeEvent[] = [];
  limiter.charges$.subscribe((charge) => charges.push(charge));
  const traffic = { updates: 0 };
  const update = backend.update.bind(backend);
  backend.update = (keys, decide) => {
    if (keys.length > 0) traffic.updates++;
    return update(keys, decide);
  };
  return {
    ...pair,
    charges,
    traffic,
    costs: () => charges.map(({ cost }) => cost.tokens),
    reserve: (cost: number, caller = 'ann') => limiter.reserve('api', caller, { cost }),
    balance: async () => {
      const { used, held } = await stored();
      return { use: used - held, held };
    },
    /**
     * The next write is decided, and then hangs. Gives what lets it arrive, which it does unless
     * another writer has changed one of its records.
     */
    hangNextWrite: () => {
      const usual = backend.update.bind(backend);
      let arrive!: () => boolean;
      backend.update = (keys, decide) => {
        backend.update = usual;
        const { records } = backend;
        const read = new Map([...records].filter(([key]) => keys.includes(key)));
        const writes = decide(read, Date.now());
        return new Promise((resolve) => {
          arrive = () => {
            const isWritten = writes.every(({ key }) => records.get(key) === read.get(key));
            if (isWritten) for (const { key, data } of writes) records.set(key, data!);
            resolve(isWritten);
            return isWritten;
          };
        });
      };
      backend.state = 'silent';
      return () => arrive();
    },
  };
}

const pass = (seconds: number) => runTimers(seconds * 1000, 500);

describe('a hold', () => {
  it('lapses within 60 s of its process, and costs nothing', async () => {
    const { reserve, backend, balance } = await start();
    await reserve(40);
    backend.state = 'down';
    await pass(44);
    expect(await balance()).toEqual({ use: 0, held: 40 });
    await pass(16);
    expect(await balance()).toEqual({ use: 0, held: 0 });
  });

  it('is renewed with the others on its key in one write, and not at all if its call is short', async () => {
    const { reserve, balance, traffic } = await start();
    for (let call = 0; call < 3; call++) {
      const short = await reserve(1);
      await pass(14);
      await short.settle(1);
    }
    expect(traffic.updates).toBe(6);

    const open = [];
    for (let call = 0; call < 20; call++) open.push(await reserve(4));
    traffic.updates = 0;
    for (let minute = 0; minute < 3; minute++) {
      await pass(61);
      expect(await balance()).toEqual({ use: 3, held: 80 });
    }
    expect(traffic.updates).toBeLessThanOrEqual(12);
    await Promise.all(open.map((reservation) => reservation.settle(2)));
    expect(await balance()).toEqual({ use: 43, held: 0 });
  });

  it('is taken again as soon as the store is back, even past the limit', async () => {
    const { reserve, other, goDown, comeBack, balance } = await start();
    const reservation = await reserve(40);
    await goDown();
    await pass(70);
    await other.consume('api', 'ann', { cost: 90 });
    await comeBack();
    expect(await balance()).toEqual({ use: 90, held: 40 });
    await reservation.settle(5);
    expect(await balance()).toEqual({ use: 95, held: 0 });
  });

  it('is taken again after its process has stalled for longer than a lease', async () => {
    const { reserve, balance } = await start();
    await reserve(40);
    await skip(100_000);
    await pass(3);
    expect(await balance()).toEqual({ use: 0, held: 40 });
  });

  it.each(['its reply is lost', 'it never arrives'])(
    'counts once after a renewal, if %s',
    async (fault) => {
      const { reserve, backend, hangNextWrite, comeBack, balance, other } = await start();
      const reservation = await reserve(40);
      await other.reserve('api', 'ann', { cost: 7, id: 'job', holdFor: '1h' });
      await pass(14);
      if (fault === 'its reply is lost') backend.state = 'losing';
      else hangNextWrite();
      await pass(6);
      await comeBack();
      await pass(2);
      expect(await balance()).toEqual({ use: 0, held: 47 });
      await reservation.settle(5);
      expect(await balance()).toEqual({ use: 5, held: 7 });
    },
  );

  it('is released from where a renewal that is under way has moved it', async () => {
    const { reserve, backend, balance } = await start();
    const reservation = await reserve(40);
    await pass(14);
    let settling: Promise<void> | undefined;
    backend.travel = () => void (settling ??= reservation.settle(5));
    await pass(4);
    await settling;
    expect(await balance()).toEqual({ use: 5, held: 0 });
  });

  it('that was admitted locally reaches the store when that is back', async () => {
    const { reserve, goDown, comeBack, balance } = await start({
      ...BALANCE,
      onStoreError: 'local',
    });
    await goDown();
    const reservation = await reserve(40);
    await comeBack();
    expect(await balance()).toEqual({ use: 0, held: 40 });
    await reservation.settle(5);
    expect(await balance()).toEqual({ use: 5, held: 0 });
  });

  it('pays its estimate after an hour, which a later settle corrects under an id of its own', async () => {
    const { reserve, balance, charges, costs } = await start();
    const reservation = await reserve(40);
    await skip(HOUR);
    await pass(1);
    expect(await balance()).toEqual({ use: 40, held: 0 });
    await reservation.settle(15);
    expect([await balance(), costs()]).toEqual([{ use: 15, held: 0 }, [40, -25]]);
    expect(charges[0].id).not.toBe(charges[1].id);
  });

  it('with an id never pays its estimate, and its extensions go when its process closes', async () => {
    const { limiter, close, balance, charges } = await start();
    const job = await limiter.reserve('api', 'ann', { cost: 40, id: 'job', holdFor: '2h' });
    await job.extend(10);
    await close();
    expect([await balance(), charges]).toEqual([{ use: 0, held: 40 }, []]);
  });
});

describe('a settle', () => {
  it('does not wait out an outage, and is told when the store has taken it', async () => {
    const { reserve, goDown, comeBack, balance, charges, lost } = await start();
    const reservations = [await reserve(40), await reserve(40)];
    await goDown();
    await Promise.all(reservations.map((reservation, at) => reservation.settle(10 + at)));
    await pass(5);
    expect(charges).toEqual([]);
    await comeBack();
    expect([await balance(), lost]).toEqual([{ use: 21, held: 0 }, []]);
    expect(charges).toMatchObject(
      [10, 11].map((tokens) => ({ cost: { tokens }, time: new Date() })),
    );
  });

  it('whose reply is lost counts once, at the time that the store took it', async () => {
    const { reserve, backend, comeBack, balance, charges, lost } = await start([BALANCE, POLICY]);
    const reservation = await reserve(8);
    const time = new Date();
    backend.state = 'losing';
    await reservation.settle(3);
    await pass(5);
    await comeBack();
    expect([await balance(), lost]).toEqual([{ use: 3, held: 0 }, []]);
    expect(charges).toMatchObject([{ cost: { tokens: 3 }, time }]);
  });

  it('counts once if the reply to the question about it is lost too', async () => {
    const { reserve, backend, hangNextWrite, comeBack, balance, costs, lost } = await start();
    const reservation = await reserve(40);
    hangNextWrite();
    await Promise.all([reservation.settle(15), pass(2)]);
    const update = backend.update.bind(backend);
    backend.update = (keys, decide) => {
      if (!keys[0]?.startsWith('lane:')) return update(keys, decide);
      Object.assign(backend, { update, state: 'losing' });
      return update(keys, decide);
    };
    await comeBack();
    await pass(2);
    expect(backend.state).toBe('down');
    await comeBack();
    await pass(2);
    expect([await balance(), costs(), lost]).toEqual([{ use: 15, held: 0 }, [15], []]);
  });

  it.each(['before', 'after'])(
    'counts once if it arrives late, %s the store is asked',
    async (when) => {
      const { reserve, hangNextWrite, comeBack, balance, costs, lost } = await start();
      const reservation = await reserve(40);
      const arrive = hangNextWrite();
      await Promise.all([reservation.settle(15), pass(2)]);
      if (when === 'before') expect(arrive()).toBe(true);
      await comeBack();
      await pass(2);
      if (when === 'after') expect(arrive()).toBe(false);
      expect([await balance(), costs(), lost]).toEqual([{ use: 15, held: 0 }, [15], []]);
    },
  );

  it('waits behind the estimate that it corrects, while the fate of that is unknown', async () => {
    const { reserve, hangNextWrite, comeBack, balance, costs } = await start();
    const reservation = await reserve(40);
    await skip(HOUR - 4000);
    await pass(3.5);
    hangNextWrite();
    await pass(3);
    await reservation.settle(15);
    await comeBack();
    await pass(2);
    expect([await balance(), costs()]).toEqual([{ use: 15, held: 0 }, [15]]);
  });

  it('keeps its id in an outage, between others on its key that have none', async () => {
    const { limiter, reserve, goDown, comeBack, balance, other } = await start();
    const job = await limiter.reserve('api', 'ann', { cost: 20, id: 'job', holdFor: '1h' });
    const reservations = [await reserve(20), job, await reserve(20)];
    await goDown();
    for (const reservation of reservations) await reservation.settle(5);
    await comeBack();
    expect(await balance()).toEqual({ use: 15, held: 0 });
    expect(await other.settle('api', 'ann', { cost: 5, id: 'job' })).toBe(false);
  });

  it('that cancels an id in an outage releases its hold afterwards', async () => {
    const { limiter, goDown, comeBack, balance } = await start();
    const job = await limiter.reserve('api', 'ann', { cost: 20, id: 'job', holdFor: '1h' });
    await goDown();
    await job.cancel();
    await comeBack();
    expect(await balance()).toEqual({ use: 0, held: 0 });
  });

  it('is told after an hour of outage, and still delivered after that', async () => {
    const { reserve, goDown, comeBack, balance, costs, lost } = await start();
    const reservation = await reserve(40);
    await goDown();
    await reservation.settle(15);
    await skip(HOUR);
    expect(costs()).toEqual([15]);
    await comeBack();
    expect([await balance(), costs(), lost]).toEqual([{ use: 15, held: 0 }, [15], []]);
  });

  it('is reported as unknown if its reply is lost and the store stays away for an hour', async () => {
    const { reserve, backend, comeBack, balance, costs, lost } = await start();
    const reservation = await reserve(40);
    backend.state = 'losing';
    await reservation.settle(15);
    await skip(HOUR - 1000);
    expect([costs(), lost]).toEqual([[], []]);
    await pass(1);
    await comeBack();
    expect(lost).toMatchObject([{ cost: 15, fate: 'unknown' }]);
    expect([await balance(), costs()]).toEqual([{ use: 15, held: 0 }, [15]]);
  });

  it('is told, and reported as dropped, if the app closes during the outage', async () => {
    const { reserve, goDown, close, costs, lost } = await start();
    const reservation = await reserve(40);
    await goDown();
    await reservation.settle(15);
    await close();
    expect([costs(), lost]).toMatchObject([[15], [{ cost: 15, fate: 'dropped' }]]);
  });

  it('by id gets a 503 in an outage, while that of the reservation is delivered later', async () => {
    const { limiter, other, goDown, comeBack, balance, costs } = await start({
      ...BALANCE,
      onStoreError: 'local',
    });
    const job = { cost: 40, id: 'job' };
    const reservation = await limiter.reserve('api', 'ann', { ...job, holdFor: '1h' });
    await goDown();
    await expect(limiter.settle('api', 'ann', job)).rejects.toMatchObject(UNAVAILABLE);
    const another = limiter.reserve('api', 'ann', { id: 'next', holdFor: '1h' });
    await expect(another).rejects.toMatchObject(UNAVAILABLE);
    await reservation.settle(15);
    await other.settle('api', 'ann', { ...job, cost: 12 });
    await comeBack();
    expect([await balance(), costs()]).toEqual([{ use: 12, held: 0 }, [12]]);
  });

  it('on a window is not lost if its answer comes late', async () => {
    const { reserve, hangNextWrite, comeBack, stored, lost } = await start(POLICY);
    const reservation = await reserve(8);
    const arrive = hangNextWrite();
    await Promise.all([reservation.settle(3), pass(2)]);
    arrive();
    await comeBack();
    expect([(await stored()).used, lost]).toEqual([3, []]);
  });
});

describe('a call that got a 503', () => {
  it.each(['consume', 'reserve', 'recordUsage', 'refund'] as const)(
    'costs nothing, though the store took its %s',
    async (method) => {
      const { limiter, backend, comeBack, balance, costs, lost } = await start();
      await limiter.consume('api', 'ann', { cost: 20 });
      backend.state = 'losing';
      await expect(limiter[method]('api', 'ann', { cost: 30 })).rejects.toMatchObject(UNAVAILABLE);
      expect(await balance()).not.toEqual({ use: 20, held: 0 });
      await comeBack();
      expect([await balance(), costs(), lost]).toEqual([{ use: 20, held: 0 }, [20], []]);
    },
  );

  it.each(['consume', 'refund'] as const)(
    "leaves the next period's use alone: %s",
    async (method) => {
      const daily = { ...BALANCE, period: 'day' } as const;
      const { limiter, other, backend, clock, comeBack, stored } = await startPair({ api: daily });
      clock.now += DAY - 1;
      await other.consume('api', 'ann', { cost: 40 });
      backend.state = 'losing';
      await expect(limiter[method]('api', 'ann', { cost: 30 })).rejects.toMatchObject(UNAVAILABLE);
      clock.now++;
      await other.consume('api', 'ann', { cost: 50 });
      await comeBack();
      expect(await stored()).toMatchObject({ used: 50 });
    },
  );

  it('stands if it has an id, and is told once though its repeat does nothing', async () => {
    const { limiter, backend, comeBack, balance, costs } = await start();
    const record = () => limiter.recordUsage('api', 'ann', { cost: 30, id: 'batch' });
    backend.state = 'losing';
    await expect(record()).rejects.toMatchObject(UNAVAILABLE);
    await comeBack();
    expect(await record()).toBe(false);
    expect([await balance(), costs()]).toEqual([{ use: 30, held: 0 }, [30]]);
  });

  it.each([
    ['consume', {}, -30],
    ['recordUsage', { id: 'batch' }, 30],
    ['refund', { id: 'call' }, -30],
  ])(
    'is reported as unknown if the app closes before the store can say: %s',
    async (method, more, cost) => {
      const { limiter, backend, close, lost } = await start();
      backend.state = 'losing';
      await limiter[method]('api', 'ann', { cost: 30, ...more }).catch(() => {});
      await proceed();
      expect(lost).toEqual([]);
      await close();
      expect(lost).toMatchObject([{ cost, fate: 'unknown' }]);
    },
  );
});

it('a call that was admitted locally counts once, though the store took it too', async () => {
  const { limiter, backend, comeBack, balance, costs } = await start({
    ...BALANCE,
    onStoreError: 'local',
  });
  backend.state = 'losing';
  await limiter.consume('api', 'ann', { cost: 30 });
  await comeBack();
  expect([await balance(), costs()]).toEqual([{ use: 30, held: 0 }, [30]]);
});
