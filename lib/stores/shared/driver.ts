import type { Budget, Claim } from '../claim.js';
import { movesQuota } from '../holds/quota-claim.js';
import type { Operation } from '../operation.js';

/**
 * An operation whose keys all lie in one partition. It is a class because it outlives a round trip:
 * V8 takes to making such object literals in its old space, where they keep all they point to alive.
 */
export class Call {
  /** Set by a driver that cannot read one of its keys. The call has then changed nothing. */
  fault: Error | undefined = undefined;

  constructor(
    readonly operation: Operation,
    readonly claims: readonly Claim[],
    /** The hashed name of each claim's key. */
    readonly names: readonly string[],
  ) {}

  /** With copies of its claims, as they are now. */
  copy(): Call {
    const claims = this.claims.map((claim) => claim.copy());
    return Object.assign(new Call(this.operation, claims, this.names), { fault: this.fault });
  }

  /** Whether it may change a quota. The fate of such a call must be known even after an outage. */
  get movesQuota(): boolean {
    return this.claims.some((claim) => movesQuota(this.operation, claim));
  }
}

/** The answer to something that took effect, or else that it never will, or that nobody can tell. */
export type Verdict<Answer> = Answer | 'unapplied' | 'unknown';

/**
 * Finds out what became of a batch that was abandoned, and sees to it that it cannot take effect
 * later. It answers with copies of the calls. If it rejects, it can be tried again.
 */
export type Inquiry = (delivery: Delivery) => Promise<Verdict<readonly Call[]>>;

/** For how long that is asked. */
export const DOUBT_MS = 3_600_000;

/** How long a server keeps the evidence. */
export const LANE_LIFE_MS = DOUBT_MS + 300_000;

/** One batch on its way. Its driver reports to it, and whoever waits for it may give it up. */
export class Delivery {
  /** True once nobody waits for the answer. From then on nothing more may be sent. */
  isAbandoned = false;
  /** A batch that fails without this can safely be sent again. */
  mayHaveApplied = false;
  /** Present if its driver can find out whether it has applied. */
  inquiry: Inquiry | undefined = undefined;
  private onAbandon: (() => void) | undefined = undefined;

  constructor(
    /** The time to decide at. Absent for the server's clock. */
    readonly now?: number,
    /** Tells that the server has answered part of the exchange, so it is not silent. */
    readonly heard: () => void = () => {},
  ) {}

  /** True just before anything is sent that could take effect, and false if the server says it did not. */
  noteDoubt(mayHaveApplied: boolean): void {
    this.mayHaveApplied = mayHaveApplied;
  }

  noteInquiry(inquiry: Inquiry | undefined): void {
    this.inquiry = inquiry;
  }

  /** For what a driver must let go of then. It takes the place of an earlier listener. */
  whenAbandoned(listener: () => void): void {
    this.onAbandon = listener;
    if (this.isAbandoned) listener();
  }

  abandon(): void {
    this.isAbandoned = true;
    this.onAbandon?.();
  }
}

/** A mistake in the client, the server or its privileges that no waiting will mend. It names the fix. */
export class SetupError extends Error {}

/** How to talk to one kind of server. Batching, deadlines and outages are not its concern. */
export interface Driver {
  /** A batch that could leave now does so at this many keys. One that has to queue grows on. */
  readonly usualBatchKeys: number;
  /** A batch is full at either count. */
  readonly maxBatchKeys: number;
  readonly maxBatchClaims: number;
  readonly maxBatchesInFlight: number;
  /** A key's name as the server knows it. All other methods get names in that form. */
  fullName(name: string): string;
  /** Keys can be decided together only if they lie in the same partition. */
  partitionOf(name: string): string;
  /** The server that holds a partition now. Each one is up or down by itself. */
  nodeOf(partition: string): string;
  /**
   * Carries out calls on one partition in order and in one step, at most once, and writes the
   * answers into their claims. Once the delivery is abandoned it touches no claim.
   *
   * @throws SetupError If it can never work. Any other error means that the server is away.
   */
  send(calls: readonly Call[], delivery: Delivery): Promise<void>;
  /**
   * Tries all that `send` needs of the client and of every server, and changes no budget.
   *
   * @throws As `send` does.
   */
  check(delivery: Delivery): Promise<void>;
  /** What is known to keep calls from reaching the server, to explain its silence. */
  obstacles(): string[];
  /** See `Store.quotaObstacle`. */
  readonly quotaObstacle?: string | undefined;
  close(): void;
}

/** No call waits longer than this many times `storeTimeout`. */
export const PATIENCE = 10;

/** The slot of a process that died is free again after this long. */
export const LEASE_MS = 30_000;

/** On a shared store a slot is a short lease, which its holder renews. */
export function storedWindowOf({ windowMs, holdsSlots }: Budget): number {
  return holdsSlots ? Math.min(windowMs, LEASE_MS) : windowMs;
}
