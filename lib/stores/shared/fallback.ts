import { LocalStore } from '../memory-store.js';
import { StoreUnavailableException } from '../store-unavailable.exception.js';
import type { Claim, Operation, StoreSettings, Verdict } from '../store.js';

/** What becomes of an operation that its store cannot take: the `onStoreError` option. */
export class Fallback {
  /** Kept from one outage to the next, so that a store that flaps grants no fresh budgets. */
  private readonly local: LocalStore | undefined;
  private readonly denies: boolean;

  constructor({ onStoreError, clock }: StoreSettings) {
    this.local = onStoreError === 'local' ? new LocalStore(clock) : undefined;
    this.denies = onStoreError === 'deny';
  }

  /** Stands in for a store that is down. */
  answer(operation: Operation, claims: readonly Claim[], cause: Error): Verdict[] {
    const decides = operation === 'charge' || operation === 'peek';
    const denies = this.denies && !claims.every(({ dryRun }) => dryRun);
    if (decides && !denies) return this.runLocally(operation, claims);
    if (decides || operation === 'reset' || operation === 'block') {
      throw new StoreUnavailableException(cause);
    }
    // A correction belongs with its charge. Out of reach, that charge stays as it is.
    return claims.map(untouched);
  }

  runLocally(operation: Operation, claims: readonly Claim[]): Verdict[] {
    const verdicts = this.local?.run(operation, claims) ?? claims.map(untouched);
    for (const verdict of verdicts) verdict.degraded = true;
    return verdicts;
  }
}

function untouched({ limit }: Claim): Verdict {
  return {
    retryAfterMs: 0,
    remaining: limit,
    resetMs: 0,
    amount: 0,
    receipt: undefined,
    degraded: true,
  };
}
