import process from 'node:process';

/** Gives the time in whole milliseconds. */
export type Clock = () => number;

/**
 * `hrtime` is cheaper than `performance.now()`, and is looked up on each call so that fake timers can
 * replace it. V8 keeps `process` as a hash table, and makes that lookup free only for a prototype.
 */
const timer = Object.create(process) as Pick<NodeJS.Process, 'hrtime'>;

const [startSeconds, startNanoseconds] = timer.hrtime();
const origin =
  performance.timeOrigin + performance.now() - (startSeconds * 1000 + startNanoseconds / 1e6);

/** Unix time that only runs forward, so a step of the system clock neither grants nor locks. */
export const steadyClock: Clock = () => {
  const uptime = timer.hrtime();
  return uptime[0] * 1000 + Math.floor(uptime[1] * 1e-6 + origin);
};
