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

/** The work that no caller waits for, such as a settle or a subscriber's write. `flush` does. */
export class Unawaited {
  private readonly tasks = new Set<Promise<unknown>>();

  /** @param task It must not reject. */
  add(task: unknown): Promise<unknown> | undefined {
    if (!(task instanceof Promise)) return undefined;
    this.tasks.add(task);
    return task.then(() => void this.tasks.delete(task));
  }

  /** Waits for the tasks that are under way now. */
  settled(): Promise<unknown> {
    return Promise.all(this.tasks);
  }
}
