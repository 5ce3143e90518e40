/**
 * Lets any number of callbacks wait for one event of a source with a single listener, where one
 * each would make Node warn of a leak. Registering returns the function that stops waiting.
 */
export function sharedListener<Source extends object>(
  listen: (source: Source, listener: () => void) => void,
): (source: Source, callback: () => void) => () => void {
  const waiting = new WeakMap<Source, Set<() => void>>();
  return (source, callback) => {
    const callbacks = waiting.get(source) ?? new Set();
    if (!waiting.has(source)) {
      waiting.set(source, callbacks);
      listen(source, () => callbacks.forEach((each) => each()));
    }
    callbacks.add(callback);
    return () => callbacks.delete(callback);
  };
}
