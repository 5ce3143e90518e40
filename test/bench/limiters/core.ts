import { createLimiter } from 'nestjs-token-limiter/core';
import type { Budget, LimiterSetup, Subject } from './subject.js';

export function open({ algorithm }: LimiterSetup, { limit, windowMs }: Budget): Subject {
  const limiter = createLimiter(algorithm!, limit, windowMs);
  return { allow: (key) => limiter.allow(key) };
}
