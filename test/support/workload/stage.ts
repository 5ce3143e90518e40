import type {
  Decision,
  LimiterFactory,
  LimiterService,
  RateLimitOptions,
} from 'nestjs-token-limiter';
import { fakeClock, startService } from '../app.js';

/** Where a workload is played: processes, of any version, and the clock that they share. */
export interface Stage {
  processes: { factory: LimiterFactory; limiter: LimiterService }[];
  clock: { now: number };
  /** The part of a decision that is written down. */
  view: (decision: Decision) => unknown;
}

export const wholeDecision: Stage['view'] = (decision) => decision;

/** A process of this version for each of the options. */
export async function startStage(...optionsOfEach: RateLimitOptions[]): Promise<Stage> {
  const clock = fakeClock();
  const processes = [];
  for (const options of optionsOfEach) {
    processes.push(await startService({ ...options, clock: clock.read }));
  }
  return { processes, clock, view: wholeDecision };
}
