import type { Reservation } from 'nestjs-token-limiter';
import { seededRandom } from '../model.js';
import type { Stage } from './stage.js';

/**
 * Fills a sliding window with many entries, corrects some, and lets it drain in jumps. The processes
 * take turns of uneven length, so what each remembers of the log goes out of date.
 */
export async function playLongLog(stage: Stage, entries: number, { refunds = true } = {}) {
  const { processes, clock, view } = stage;
  const roll = seededRandom(entries);
  const limit = entries * 5;
  const limiters = processes.map(({ factory }) =>
    factory.create('long', { key: 'global', limit, window: `${entries * 100}ms` }),
  );
  let turn = 0;
  const nextLimiter = () => limiters[(roll(3) === 0 ? ++turn : turn) % limiters.length];
  const open: Reservation[] = [];
  const fill = async (count: number) => {
    const limiter = nextLimiter();
    const made = Array.from({ length: count }, () => {
      clock.now += 50;
      return limiter.reserve(undefined, { cost: 1 + roll(3) });
    });
    open.push(...(await Promise.all(made)));
  };

  const seen: unknown[] = [];
  for (let filled = 0; filled < entries; filled += 100) await fill(100);
  for (let round = 0; round < 60; round++) {
    // A run of neighbours leaves whole pages empty. The newest move the end of the log.
    const from = round % 5 === 0 ? -40 : roll(open.length);
    const run = open.splice(from, round % 3 === 0 ? 70 : 1);
    await Promise.all(run.map((held) => (round % 2 ? held.cancel() : held.settle(1))));
    clock.now += roll(entries * 4);
    await fill(roll(12));
    const limiter = nextLimiter();
    if (refunds && round % 4 === 1) await limiter.refund(undefined, { cost: roll(entries / 10) });
    for (const cost of [limit, limit - roll(entries * 2), limit - roll(100)]) {
      seen.push(view(await limiter.peek(undefined, { cost })));
    }
  }
  return seen;
}
