/**
 * Makes a clock that leaves out stalls of our own event loop: however long it went unread, that
 * counts as `longestStepMs` at most. Whoever relies on it reads it more often than that.
 */
export function wakingClock(longestStepMs: number): () => number {
  let time = 0;
  let lastRead = performance.now();
  return () => {
    const now = performance.now();
    time += Math.min(now - lastRead, longestStepMs);
    lastRead = now;
    return time;
  };
}
