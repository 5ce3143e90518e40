import { type Clock, steadyClock } from './clock.js';
import { SWEEP_TICK_MS } from './keyspace/sweeper.js';

/**
 * Tells the sweeper the time when callers pass their own. Times that follow real time are taken
 * to run on while nobody calls, so idle keys are freed. Any others, such as a simulation's, stand
 * still until the next call, so no key is freed early.
 */
export class CallersClock {
  /** The time of the latest call. */
  latest = 0;
  private latestAtLastRead = -1;
  private source: Clock | undefined;

  read(): number {
    const { latest } = this;
    if (latest !== this.latestAtLastRead) {
      this.latestAtLastRead = latest;
      this.source = [steadyClock, () => Date.now()].find((clock) => {
        const lead = clock() - latest;
        return lead >= 0 && lead <= 4 * SWEEP_TICK_MS;
      });
    }
    return this.source?.() ?? latest;
  }
}
