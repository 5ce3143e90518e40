import { PerformanceObserver } from 'node:perf_hooks';
import { setTimeout as sleep } from 'node:timers/promises';

type Span = [from: number, to: number];

/** Shorter spans are not kept, so that the log itself gives the collector little to do. */
const SHORTEST_MS = 0.05;

/** Records stretches of work, and tells the garbage collector's share of them from the rest. */
export class PauseLog {
  private readonly spans: Span[] = [];
  private readonly collections: Span[] = [];
  private readonly observer = new PerformanceObserver((list) => {
    for (const { startTime, duration } of list.getEntries()) {
      this.collections.push([startTime, startTime + duration]);
    }
  });

  constructor() {
    this.observer.observe({ entryTypes: ['gc'] });
  }

  add(from: number, to: number) {
    if (to - from > SHORTEST_MS) this.spans.push([from, to]);
  }

  /** The longest stretch less the collections within it, and the longest of those collections. */
  async close() {
    // Collections are reported on later turns of the event loop.
    await sleep(20);
    await sleep(20);
    this.observer.disconnect();
    const longest = { own: 0, collector: 0 };
    for (const [from, to] of this.spans) {
      let own = to - from;
      for (const [began, ended] of this.collections) {
        const overlap = Math.max(Math.min(to, ended) - Math.max(from, began), 0);
        own -= overlap;
        longest.collector = Math.max(longest.collector, overlap);
      }
      longest.own = Math.max(longest.own, own);
    }
    return longest;
  }
}
