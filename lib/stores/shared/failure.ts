import type { Claim } from '../claim.js';
import { hasId } from '../holds/quota-claim.js';
import type { Operation } from '../operation.js';
import { StoreUnavailableException } from '../store.js';
import type { Call, Verdict } from './driver.js';

/**
 * - `'bad-key'`: the server answered, but cannot read a key of this call. Others are not affected.
 * - `'slow'`: the server is answering, but did not get to this call in time.
 * - `'away'`: the server is silent, or fails every call. Only this is an outage.
 *
 * A `SetupError` stops start-up. Once the app runs it can only count as `'away'`, with its message.
 */
export type FailureKind = 'bad-key' | 'slow' | 'away';

/** What became of a claim. It is `'dropped'` if it did nothing, and never could. */
export type Outcome = Verdict<Claim> | 'dropped';

/** Why a call has no answer from its server, and what follows from that for every store. */
export class Failure {
  /** @param follow Present if the server may have carried the call out. It finds out, in time. */
  constructor(
    readonly kind: FailureKind,
    readonly cause: Error,
    private readonly follow?: (listener: (verdict: Verdict<Call>) => void) => void,
  ) {}

  get mayHaveApplied(): boolean {
    return this.follow !== undefined;
  }

  /** Whether sending the call again later is safe, and could help. */
  get isRetriable(): boolean {
    return !this.mayHaveApplied && this.kind !== 'bad-key';
  }

  /** Tells what became of one of the call's claims: at once, or when the server is back. */
  trace(index: number, listener: (outcome: Outcome) => void): void {
    if (!this.follow) return listener(this.isRetriable ? 'unapplied' : 'dropped');
    this.follow((verdict) => {
      if (typeof verdict === 'string') listener(verdict);
      else listener(verdict.fault ? 'dropped' : verdict.claims[index]);
    });
  }

  /** @throws StoreUnavailableException If the call may not go on without the server. */
  checkPassable(operation: Operation, claims: readonly Claim[]): void {
    const isPassable = isDecision(operation)
      ? !claims.some((claim) => this.stops(claim))
      : operation === 'settle' || operation === 'renew' || operation === 'alert';
    if (!isPassable) throw new StoreUnavailableException(this.cause);
  }

  /** `'local'` stands in only for a server that is away. One that is up is never bypassed. */
  stops(claim: Claim): boolean {
    const { rule } = claim;
    if (rule.dryRun || rule.onStoreError === 'allow') return false;
    // A hold with an id has to outlive this process.
    return rule.onStoreError === 'deny' || hasId(claim) || this.kind !== 'away';
  }
}

/** Whether an operation admits or refuses. */
export function isDecision(operation: Operation): boolean {
  return operation === 'charge' || operation === 'peek';
}

/** What an error says. A connection that fails on several addresses has a code and no message. */
export function reasonOf(error: NodeJS.ErrnoException | undefined): string | undefined {
  return error?.message || error?.code;
}
