import { inspect } from 'node:util';
import { Logger } from '@nestjs/common';
import { LRUCache } from 'lru-cache';
import { type Clock, steadyClock } from './core/clock.js';

export const logger = new Logger('RateLimit');

/** Logs a fault in the app's own code that must not reach a request. */
export function logFault(where: string, error: unknown): void {
  // Quoting keeps on one line whatever a caller managed to get into the message.
  const text = error instanceof Error ? `${error.name}: ${error.message}` : inspect(error);
  const frames = error instanceof Error ? error.stack?.slice(text.length + 1) : undefined;
  logger.error(`${where} failed: ${JSON.stringify(text)}`, frames);
}

const QUIET_MS = 60_000;
const MAX_SUBJECTS = 1024;

/** For what callers can cause at will: each subject is logged at most once a minute. */
export class LogThrottle {
  private readonly quietSince = new LRUCache<string, number>({ max: MAX_SUBJECTS });

  constructor(private readonly clock: Clock = steadyClock) {}

  allows(subject: string): boolean {
    const isDue = Math.abs(this.clock() - (this.quietSince.get(subject) ?? -Infinity)) >= QUIET_MS;
    if (isDue) this.restart(subject);
    return isDue;
  }

  /** Starts a subject's quiet minute, as when it has been logged by other means. */
  restart(subject: string): void {
    this.quietSince.set(subject, this.clock());
  }
}
