import { AsyncLocalStorage } from 'node:async_hooks';

/**
 * Runs a function outside the current async context. Whatever outlives a request is started this
 * way, or it would keep that request's `AsyncLocalStorage` stores alive.
 */
export const detached = AsyncLocalStorage.snapshot();

/** A timer that keeps neither the process nor the current request alive. */
export function inBackground(delayMs: number, task: () => void): NodeJS.Timeout {
  return detached(() => setTimeout(task, delayMs).unref());
}
