import type { Receipt } from '../../core/algorithms/tally.js';
import { inBackground } from '../../core/background.js';
import type { Clock } from '../../core/clock.js';
import type { MaybePromise, Pending } from '../../core/maybe-promise.js';
import type { Claim } from '../claim.js';
import type { Operation } from '../operation.js';
import { LEASE_MS } from './driver.js';

/** A lease outlives two renewals that fail. */
const RENEW_EVERY_MS = LEASE_MS / 3 - 1000;

/** No key has this epoch, so a receipt with it names no charge. */
const VOID_EPOCH = -1;

interface Lease {
  claim: Claim;
  /** The holder's own receipt. A renewal updates it in place. */
  receipt: Receipt;
  endsAt: number;
  renewedAt: number;
  /** Its last renewal did not reach the server, or was not answered. */
  isDisrupted: boolean;
  timer?: NodeJS.Timeout;
  renewal?: Promise<void>;
}

/** The way to the servers, past the leases. */
export interface LeaseSender {
  run(operation: Operation, claims: readonly Claim[]): MaybePromise<void>;
  isUp(claim: Claim): boolean;
}

export function needsLease({ budget }: Claim): boolean {
  return budget.holdsSlots && budget.windowMs > LEASE_MS;
}

/** Keeps the concurrency slots of this process held on a shared store, until `maxHold`. */
export class Leases {
  private readonly leases = new Map<Receipt, Lease>();

  constructor(
    private readonly store: LeaseSender,
    private readonly clock: Clock,
  ) {}

  close(): void {
    for (const { timer } of this.leases.values()) clearTimeout(timer);
    this.leases.clear();
  }

  /** Starts renewing a slot that the server has just given. */
  add(claim: Claim): void {
    const { receipt, degraded, budget } = claim;
    if (!receipt || degraded || !needsLease(claim)) return;
    const now = this.clock();
    const endsAt = now + budget.windowMs;
    const lease = { claim, receipt, endsAt, renewedAt: now, isDisrupted: false };
    this.leases.set(receipt, lease);
    this.schedule(lease);
  }

  /** Lets go of the slot that a claim frees. It must wait if that is being moved. */
  remove({ corrects: receipt }: Claim): Pending {
    const lease = receipt && this.leases.get(receipt);
    if (!lease) return;
    clearTimeout(lease.timer);
    this.leases.delete(receipt);
    return lease.renewal;
  }

  private schedule(lease: Lease): void {
    const delayMs = Math.min(RENEW_EVERY_MS, lease.endsAt - this.clock());
    lease.timer = inBackground(Math.max(delayMs, 0), () => (lease.renewal = this.renew(lease)));
  }

  renewDisrupted(): void {
    for (const lease of this.leases.values()) {
      if (!lease.isDisrupted || lease.renewal) continue;
      clearTimeout(lease.timer);
      lease.renewal = this.renew(lease);
    }
  }

  private async renew(lease: Lease): Promise<void> {
    const { receipt } = lease;
    if (this.clock() >= lease.endsAt || !(await this.keep(lease))) {
      this.leases.delete(receipt);
      // The holder's own refund is still to come, and must not free somebody else's slot.
      const last = { ...receipt };
      receipt.epoch = VOID_EPOCH;
      await this.ask('settle', lease, last);
    }
    lease.renewal = undefined;
    if (this.leases.has(receipt)) this.schedule(lease);
  }

  /** Moves the slot to the present, and returns false if a reset has ended it. */
  private async keep(lease: Lease): Promise<boolean> {
    const { receipt, isDisrupted } = lease;
    const hasLapsed = receipt.epoch === VOID_EPOCH || this.clock() - lease.renewedAt >= LEASE_MS;
    const isLost = isDisrupted && hasLapsed && this.store.isUp(lease.claim);
    let answer = await (isLost ? this.ask('settle', lease) : this.ask('renew', lease, receipt));
    if (!answer.receipt && !answer.degraded && isDisrupted) {
      answer = await this.ask('settle', lease);
    }
    lease.isDisrupted = answer.degraded;
    if (answer.degraded) {
      // Unless the receipt came back, the charge may have moved. The old one then lapses by itself.
      if (answer.receipt !== receipt) receipt.epoch = VOID_EPOCH;
      if (answer.receipt && answer.receipt !== receipt)
        await this.ask('settle', lease, answer.receipt);
      return true;
    }
    Object.assign(receipt, answer.receipt);
    lease.renewedAt = this.clock();
    return answer.receipt !== undefined;
  }

  /** A `settle` frees the slot that has the receipt, or takes one if there is none. */
  private async ask(operation: Operation, lease: Lease, receipt?: Receipt): Promise<Claim> {
    const claim = lease.claim.another(1);
    claim.corrects = receipt;
    await this.store.run(operation, [claim]);
    return claim;
  }
}
