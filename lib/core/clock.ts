import process from 'node:process';

/** Gives the time in whole milliseconds. */
export type Clock = () => number;

/**
 * `hrtime` is cheaper than `performance.now()`, and is looked up on each call so that fake timers can
 * replace it. V8 keeps `process` as a hash table. Making it a prototype has V8 cache that lookup.
 */
const timer = Object.create(process) as Pick<NodeJS.Process, 'hrtime'>;

// Not from `performance.timeOrigin`, which some fake timers spoil.
const startTime = Date.now();
const [startSeconds, startNanoseconds] = timer.hrtime();
const origin = startTime - (startSeconds * 1000 + startNanoseconds / 1e6);

/** Unix time that only runs forward, so a step of the system clock neither grants nor locks. */
export const steadyClock: Clock = () => {
  const uptime = timer.hrtime();
  return uptime[0] * 1000 + Math.floor(uptime[1] * 1e-6 + origin);
};
