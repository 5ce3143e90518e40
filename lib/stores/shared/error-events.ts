export interface ErrorEmitter {
  on(event: 'error', listener: (error: Error) => void): unknown;
}

const heard = new WeakSet<ErrorEmitter>();

/**
 * A lost connection is an `'error'` event on a client or pool, and that ends the process if nobody
 * listens. The store reports the outage itself. The app's own listeners still get the event.
 */
export function surviveErrorEvents(client: ErrorEmitter): void {
  if (heard.has(client)) return;
  heard.add(client);
  client.on('error', () => {});
}
