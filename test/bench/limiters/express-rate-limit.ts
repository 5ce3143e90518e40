import { type ClientRateLimitInfo, MemoryStore, type Options } from 'express-rate-limit';
import type { Budget, LimiterSetup, Subject } from './subject.js';

export function open(_: LimiterSetup, { limit, windowMs }: Budget): Subject {
  const store = new MemoryStore();
  store.init({ windowMs } as Options);
  return {
    call: (key) => store.increment(key),
    isAdmitted: ({ totalHits }: ClientRateLimitInfo) => totalHits <= limit,
  };
}
