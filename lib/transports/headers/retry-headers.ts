import type { SetHeader } from '../transport.js';

/** The official OpenAI client retries at once when told to wait for longer than this. */
const LONGEST_OBEYED_WAIT_MS = 60_000;

export function writeRetryHeaders(retryAfterMs: number, response: unknown, set: SetHeader): void {
  if (retryAfterMs < Infinity) {
    set(response, 'retry-after', String(Math.ceil(retryAfterMs / 1000)));
    set(response, 'retry-after-ms', String(retryAfterMs));
  }
  if (retryAfterMs > LONGEST_OBEYED_WAIT_MS) set(response, 'x-should-retry', 'false');
}
