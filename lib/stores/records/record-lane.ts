import { LANE_LIFE_MS, type Verdict } from '../shared/driver.js';
import type { Lane } from '../shared/lanes.js';
import type { RecordWrite } from './backend.js';
import type { Updater, WritePlan } from './updater.js';

/** Rounding leaves an indexed expiry unchanged on most writes, which makes them cheap. */
const EXPIRY_STEP_MS = 60_000;

/** The record by which a batch whose commit was never answered can be told to have been written. */
export class RecordLane {
  readonly key: string;
  private readonly written: string;
  private expiresAt = 0;

  constructor(readonly lane: Lane) {
    this.key = lane.name;
    this.written = `[${lane.serial}]`;
  }

  /** What the batch writes along with its budgets. */
  mark(now: number): RecordWrite {
    this.expiresAt = Math.ceil((now + LANE_LIFE_MS) / EXPIRY_STEP_MS) * EXPIRY_STEP_MS;
    return { key: this.key, data: this.written, expiresAt: this.expiresAt };
  }

  /** Where the batch's mark is missing it writes another, and a commit that still hangs then fails. */
  async inquire(updater: Updater): Promise<Verdict<'applied'>> {
    const { key, written, expiresAt } = this;
    let verdict: Verdict<'applied'> = 'unknown';
    const plan: WritePlan = (records, now) => {
      if (records.get(key) === written) verdict = 'applied';
      else verdict = now < expiresAt ? 'unapplied' : 'unknown';
      return verdict === 'unapplied' ? [{ key, data: `[-${this.lane.serial}]`, expiresAt }] : [];
    };
    while ((await updater.attempt([key], plan)) !== 'written') await updater.pause(0);
    return verdict;
  }
}
