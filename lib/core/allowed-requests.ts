import { SlidingWindow } from './algorithms/sliding-window.js';
import { checkCost, checkWhole, invalid, MAX_LIMIT, MAX_WINDOW_MS, show } from './bounds.js';

/** Seconds become whole microseconds, so that 0.1 + 0.2 is on the same tick as 0.3. */
const TICKS_PER_SECOND = 1e6;

/** Past this a tick is no longer exact. Unix seconds stay below it until the year 2223. */
const MAX_SECONDS = 8e9;

/**
 * Replays one client's requests through an exact sliding window, in linear time, and returns the
 * ids of those admitted, in order. A refused request costs nothing.
 *
 * @param requests In order of time. Timestamps count to the microsecond.
 * @throws If a request is out of order or malformed. The message names it.
 * @example
 * allowedRequests([['a', 0, 60], ['b', 1, 60], ['c', 10, 60]], 10, 100); // ['a', 'c']
 */
export function allowedRequests<Id>(
  requests: readonly (readonly [id: Id, timestampSeconds: number, tokens: number])[],
  windowSeconds: number,
  budget: number,
): Id[] {
  if (!Array.isArray(requests)) throw invalid('requests', 'a list', requests);
  const limit = checkWhole(budget, 0, MAX_LIMIT, 'budget');
  const window = new SlidingWindow(
    toTicks(windowSeconds, 0.001, MAX_WINDOW_MS / 1000, 'windowSeconds'),
  );
  // Made at its largest, since growing a list of millions copies it many times.
  const admitted = new Array<Id>(requests.length);
  let count = 0;
  for (let index = 0; index < requests.length; index++) {
    const request = requests[index];
    try {
      if (!Array.isArray(request)) throw invalid('it', '[id, timestampSeconds, tokens]', request);
      const now = toTicks(request[1], 0, MAX_SECONDS, 'its timestamp');
      const cost = checkCost(request[2], 'its token count');
      if (now < window.time) {
        const previous = window.time / TICKS_PER_SECOND;
        throw new RangeError(`its timestamp ${request[1]} is out of order, after ${previous}`);
      }
      window.advance(now);
      if (window.used + cost > limit) continue;
      if (cost > 0) window.charge(now, limit, cost);
      admitted[count++] = request[0];
    } catch (error) {
      const fault = error as Error;
      fault.message = `Request ${show(request?.[0])} (index ${index}): ${fault.message}`;
      throw fault;
    }
  }
  admitted.length = count;
  return admitted;
}

function toTicks(seconds: unknown, min: number, max: number, subject: string): number {
  if (typeof seconds === 'number' && seconds >= min && seconds <= max) {
    return Math.round(seconds * TICKS_PER_SECOND);
  }
  throw invalid(subject, `a number of seconds from ${min} to ${max}`, seconds);
}
