import process from 'node:process';

/** Gives the time in whole milliseconds. */
export type Clock = () => number;

/** Cheaper than `performance.now()`, and fake timers replace it just the same. */
function uptimeMs(): number {
  const time = process.hrtime();
  return time[0] * 1000 + time[1] / 1e6;
}

const origin = performance.timeOrigin + performance.now() - uptimeMs();

/** Unix time that only runs forward, so a step of the system clock neither grants nor locks. */
export const steadyClock: Clock = () => Math.floor(origin + uptimeMs());
