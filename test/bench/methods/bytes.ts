import type { Round } from '../harness/row.js';
import { KEYS } from '../keys.js';
import { admitEach, type LimiterSetup, openSubject, type Subject } from '../limiters/subject.js';
import { memoryInUse } from './memory-in-use.js';

const COUNT = 500_000;

/** The memory that a key with one charge keeps alive. Only the limiter holds the key's string. */
export function start(setup: LimiterSetup): Round {
  // Some limiters outlive their last use through timers, so all are kept, and none is freed midway.
  const kept: Subject[] = [];
  return async () => {
    const subject = await openSubject(setup, { limit: 100, windowMs: 24 * 86_400_000 });
    kept.push(subject);
    const before = await memoryInUse();
    await admitEach(subject, COUNT, KEYS.ipv4);
    return { value: ((await memoryInUse()) - before) / COUNT };
  };
}
