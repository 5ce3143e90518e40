import process from 'node:process';

/** Gives the time in whole milliseconds. */
export type Clock = () => number;

const [startSeconds, startNanoseconds] = process.hrtime();
const origin =
  performance.timeOrigin + performance.now() - (startSeconds * 1000 + startNanoseconds / 1e6);

/** Unix time that only runs forward, so a step of the system clock neither grants nor locks. */
export const steadyClock: Clock = () => {
  // Cheaper than `performance.now()`, and fake timers replace it just the same.
  const uptime = process.hrtime();
  return uptime[0] * 1000 + Math.floor(uptime[1] * 1e-6 + origin);
};
