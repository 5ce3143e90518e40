import { Logger } from '@nestjs/common';
import { inspect } from 'node:util';

export const logger = new Logger('RateLimit');

/** Logs a fault in the app's own code that must not reach a request. */
export function logFault(where: string, error: unknown): void {
  // Quoting keeps on one line whatever a caller managed to get into the message.
  const text = error instanceof Error ? `${error.name}: ${error.message}` : inspect(error);
  const frames = error instanceof Error ? error.stack?.slice(text.length + 1) : undefined;
  logger.error(`${where} failed: ${JSON.stringify(text)}`, frames);
}
