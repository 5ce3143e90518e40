import type { Claim } from '../claim.js';
import { type Operation, StoreUnavailableException } from '../store.js';

/**
 * - `'bad-key'`: the server answered, but cannot read a key of this call. Others are not affected.
 * - `'slow'`: the server is answering, but did not get to this call in time.
 * - `'away'`: the server is silent, or fails every call. Only this is an outage.
 *
 * A `SetupError` stops start-up. Once the app runs it can only count as `'away'`, with its message.
 */
export type FailureKind = 'bad-key' | 'slow' | 'away';

/** Why a call has no answer from its server, and what follows from that for every store. */
export class Failure {
  /** @param mayHaveApplied The server may have carried the call out, so it is never sent again. */
  constructor(
    readonly kind: FailureKind,
    readonly cause: Error,
    readonly mayHaveApplied = false,
  ) {}

  /** Whether sending the call again later is safe, and could help. */
  get isRetriable(): boolean {
    return !this.mayHaveApplied && this.kind !== 'bad-key';
  }

  /** @throws StoreUnavailableException If the call may not go on without the server. */
  checkPassable(operation: Operation, claims: readonly Claim[]): void {
    const isPassable = isDecision(operation)
      ? !claims.some((claim) => this.stops(claim))
      : isSettlement(operation) || operation === 'renew' || operation === 'alert';
    if (!isPassable) throw new StoreUnavailableException(this.cause);
  }

  /** `'local'` stands in only for a server that is away. One that is up is never bypassed. */
  stops({ rule }: Claim): boolean {
    if (rule.dryRun || rule.onStoreError === 'allow') return false;
    return rule.onStoreError === 'deny' || this.kind !== 'away';
  }
}

/** Whether an operation admits or refuses. */
export function isDecision(operation: Operation): boolean {
  return operation === 'charge' || operation === 'peek';
}

/** Whether an operation corrects an earlier charge. It never fails, and can wait for the server. */
export function isSettlement(operation: Operation): boolean {
  return operation === 'refund' || operation === 'overrun';
}

/** What an error says. A connection that fails on several addresses has a code and no message. */
export function reasonOf(error: NodeJS.ErrnoException | undefined): string | undefined {
  return error?.message || error?.code;
}
