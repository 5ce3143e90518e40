import { AsyncLocalStorage } from 'node:async_hooks';

/** Node fires a longer timer at once. */
export const LONGEST_TIMER_MS = 2 ** 31 - 1;

/**
 * Runs a function outside the current async context. Whatever outlives a request is started this
 * way, or it would keep that request's `AsyncLocalStorage` stores alive.
 */
export const detached = AsyncLocalStorage.snapshot();

/** A timer that keeps neither the process nor the current request alive. */
export function inBackground(delayMs: number, task: () => void): NodeJS.Timeout {
  return detached(() => setTimeout(task, Math.min(delayMs, LONGEST_TIMER_MS)).unref());
}
