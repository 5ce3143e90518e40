import type { Pending } from '../../core/maybe-promise.js';

export interface Ending {
  /** `'left'` means that nobody wanted the rest, and `'cut'` that the gauge stopped it. */
  how: 'complete' | 'failed' | 'left' | 'cut';
  /** What failed it or cut it. */
  error?: unknown;
  /** Whether the source may be at work on another item. */
  isReading?: boolean;
  /** The items that the source has made, and that nobody will get. */
  unread?: unknown[];
}

/** Works out what a stream costs. A pump shows it each item, and then the end. */
export interface Gauge {
  /**
   * Present if the gauge can stop the work behind the stream. The stream ends when this aborts, and
   * one that its consumer leaves ends at once. Without it, the source is first given time to close.
   */
  readonly signal?: AbortSignal;
  /** The item is passed on once this has resolved. A throw or a rejection cuts the stream. */
  item(item: unknown): Pending;
  /** Called once. The consumer learns of the end when this has resolved. It must not fail. */
  end(ending: Ending): Pending;
}

/** Carries one stream past its gauge. */
export interface Pump {
  /** Has the same items as the source. */
  readonly stream: unknown;
  readonly hasStarted: boolean;
  /** Nobody is expected to start it, or to ask it for more. One who does gets it ungauged. */
  leave(): void;
}
