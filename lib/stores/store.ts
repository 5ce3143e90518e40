import { ServiceUnavailableException } from '@nestjs/common';
import type { Clock } from '../core/clock.js';
import type { MaybePromise } from '../core/maybe-promise.js';
import type { Claim } from './claim.js';
import type { Operation } from './operation.js';
import type { Deadline } from './shared/deadline.js';

/** The answer of `LimiterService.health`. */
export interface StoreHealth {
  /** Whether every node of the store answered in time. */
  up: boolean;
  /** Why one did not. */
  error?: Error;
}

/** The private interface between the limiter and every store. Memory needs only `run`. */
export interface Store {
  /**
   * Writes an answer into each claim. It returns a promise only if it has to ask a server.
   *
   * @param isWaiting The charge is for a call that waits its turn, so only the server may refuse it.
   */
  run(operation: Operation, claims: readonly Claim[], isWaiting?: boolean): MaybePromise<void>;
  /**
   * Has a cost on a window delivered that was decided at `time` without the server, and is final. A negative
   * amount takes some of that back.
   */
  owe?(claim: Claim, amount: number, time: number): void;
  /** Rejects if the store can never work. One that is merely down is no reason. */
  start?(): Promise<void>;
  /** Why it would lose a quota's count, as far as it has found out. It names the fix. */
  readonly quotaObstacle?: string | undefined;
  /** Never rejects. */
  health?(): Promise<StoreHealth>;
  /** Waits for the corrections that are under way. It never rejects, and gives up at `deadline`. */
  flush?(deadline: Deadline): Promise<void>;
  /** Stops background work, and reports what could not be delivered. It never closes a client. */
  close?(): void;
}

/** A correction that is lost was `'dropped'` if the store certainly lacks it. */
export type Fate = 'dropped' | 'unknown';

export interface StoreObserver {
  wentDown(node: string, error: Error): void;
  cameUp(node: string): void;
  /** @param cost It is negative for a refund. */
  correctionLost(claim: Claim, cost: number, fate: Fate): void;
  /** Absent when nobody measures, which spares reading the clock. */
  answered?: (seconds: number) => void;
}

export interface StoreSettings {
  /** Absent for the store's own clock. */
  clock: Clock | undefined;
  timeoutMs: number;
  observer: StoreObserver;
}

/** What the `store` option takes. Only the stores of this package can be one. */
export abstract class RateLimitStore {
  /** Which kind of store this is. */
  abstract readonly kind:
    'memory' | 'redis' | 'postgresql' | 'sqlite' | 'mysql' | 'mongodb' | 'custom';

  /** @internal */
  abstract open(settings: StoreSettings): Store;
}

/** The 503 for a call that needs a store that is down, too slow, or cannot read its key. */
export class StoreUnavailableException extends ServiceUnavailableException {
  constructor(cause: unknown) {
    super('The rate limit store is unavailable', { cause, description: 'Service Unavailable' });
  }

  /** What a GraphQL server sends with the error, also after a filter of the app has rethrown it. */
  get extensions(): { code: 'SERVICE_UNAVAILABLE' } {
    return { code: 'SERVICE_UNAVAILABLE' };
  }
}
