/** Lets one piece of logic serve memory without an `await`, and shared stores with one. */
export type MaybePromise<T> = T | Promise<T>;

/** What a step returns that has no result: a promise if it has to be waited for. */
export type Pending = Promise<unknown> | void;

export function andThen<T, U>(
  value: MaybePromise<T>,
  next: (value: T) => U,
): MaybePromise<Awaited<U>> {
  return (value instanceof Promise ? value.then(next) : next(value)) as MaybePromise<Awaited<U>>;
}

/** Waits for two things that are under way, if either has to be waited for. */
export function both(first: Pending, second: Pending): Pending {
  return first && second ? Promise.all([first, second]) : (first ?? second);
}

/** Turns any thenable from a user's function, such as an ORM's query, into a real promise. */
export function adopt<T>(value: T | PromiseLike<T>): MaybePromise<T> {
  const isThenable = typeof (value as Partial<PromiseLike<T>> | undefined)?.then === 'function';
  return isThenable ? Promise.resolve(value) : (value as T);
}

/**
 * Rejects the promise that is resolved with it, once its handlers are attached. Throwing, or
 * rejecting before then, costs Node more than a whole decision.
 */
export function rejection(reason: unknown): PromiseLike<never> {
  const then = (_resolve: unknown, reject: (reason: unknown) => void): void => reject(reason);
  return { then } as PromiseLike<never>;
}

/** Runs `task`, and hands whatever it throws or rejects with to `recover`. */
export function attempt<T>(
  task: () => MaybePromise<T>,
  recover: (error: unknown) => T,
): MaybePromise<T> {
  try {
    const result = task();
    return result instanceof Promise ? result.catch(recover) : result;
  } catch (error) {
    return recover(error);
  }
}
