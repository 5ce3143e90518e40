import { equal, ok } from 'node:assert/strict';
import type { Reservation } from 'nestjs-token-limiter';
import type { Round } from '../harness/row.js';
import { isAdmitted, startModule } from '../limiters/start-service.js';
import type { StoreName } from '../limiters/subject.js';

const ROUND_MS = 100;
const LEAST_TURNS = 3000;
const WINDOW_MS = 86_400_000;
const COST = 10;
const SETTLED_COST = 4;

/**
 * Times three calls on a key that always has `charges` live charges, each at a time of its own.
 * The clock moves one step before each charge, so the oldest expires as the newest comes. Every
 * second charge is a reservation, which is settled once it lies in the middle of the window.
 */
export async function start({
  store,
  charges,
}: {
  store: StoreName;
  charges: number;
}): Promise<Round> {
  const limit = charges * COST;
  const pairs = charges / 2;
  const open = Math.floor(pairs / 2);
  const steadyRemaining = (pairs - open) * (COST - SETTLED_COST);
  let now = 0;
  const { service } = await startModule(store, {
    clock: () => now,
    policies: { api: { limit, window: `${WINDOW_MS}ms`, key: 'user' } },
  });
  const reservations: Reservation[] = [];
  let turn = 0;

  function admit() {
    now += WINDOW_MS / charges;
    return service.tryConsume('api', 'key', { cost: COST });
  }

  function reserve() {
    now += WINDOW_MS / charges;
    return service.reserve('api', 'key', { cost: COST });
  }

  // A short history gets many turns too, or only the long one would have warmed its code up.
  for (; turn < Math.max(pairs, LEAST_TURNS); turn++) {
    ok(isAdmitted(await admit()));
    const slot = turn % open;
    // Sent together, they take one round trip.
    [reservations[slot]] = await Promise.all([reserve(), reservations[slot]?.settle(SETTLED_COST)]);
  }

  return async () => {
    const total = { admit: 0, refuse: 0, settle: 0, nothing: 0 };
    async function timed<T>(name: keyof typeof total, call: () => T | Promise<T>) {
      const began = performance.now();
      const outcome = await call();
      total[name] += performance.now() - began;
      return outcome;
    }

    const firstTurn = turn;
    for (const deadline = performance.now() + ROUND_MS; performance.now() < deadline; turn++) {
      ok(isAdmitted(await timed('admit', admit)), 'A charge that fits was refused');
      const due = reservations[turn % open];
      reservations[turn % open] = await reserve();
      await timed('settle', () => due.settle(SETTLED_COST));
      const refusal = await timed('refuse', () =>
        service.tryConsume('api', 'key', { cost: limit / 2 }),
      );
      await timed('nothing', () => {});
      ok(!isAdmitted(refusal), 'A cost that does not fit was admitted');
      equal(refusal.remaining, steadyRemaining, 'The key does not hold the charges that it should');
      ok(Math.abs(refusal.retryAfterMs / WINDOW_MS - 0.5) <= 0.1, 'The wait is not half a window');
    }
    // The timing's own cost would bring every ratio closer to 1.
    const each = (sum: number) => (sum - total.nothing) / (turn - firstTurn);
    return { admit: each(total.admit), refuse: each(total.refuse), settle: each(total.settle) };
  };
}
