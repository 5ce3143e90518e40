import { inBackground } from '../../core/background.js';
import type { Clock } from '../../core/clock.js';
import type { Pending } from '../../core/maybe-promise.js';
import { HOLD_LEASE_MS, type Hold } from '../holds/book.js';
import type { QuotaClaim } from '../holds/quota-claim.js';

/** A call that is over sooner costs no renewal. */
const RENEW_AFTER_MS = HOLD_LEASE_MS / 3;
const TICK_MS = RENEW_AFTER_MS / 5;

/** The holds of this process on one key. */
class OwnHolds {
  /** With the time at which the server last took each, oldest first. */
  readonly takenAt = new Map<Hold, number>();
  /** Whether the server lacks one of them. */
  isIncomplete = false;
  renewal: Promise<void> | undefined = undefined;

  /** @param claim Stands for the key and its quota. */
  constructor(readonly claim: QuotaClaim) {}
}

/** The renewer's way to the servers. */
export interface RenewalSender {
  isUp(name: string): boolean;
  settle(claim: QuotaClaim): Pending;
}

/**
 * Keeps the holds of this process from lapsing. One write releases all that it has on a key and takes
 * their sum anew, which also restores those that have lapsed or were taken in an outage.
 */
export class HoldRenewer {
  private readonly keys = new Map<string, OwnHolds>();
  private timer: NodeJS.Timeout | undefined;
  private elapsedMs = 0;
  private lastReading: number | undefined;
  private isClosed = false;

  constructor(
    private readonly sender: RenewalSender,
    private readonly clock: Clock,
  ) {}

  /** Takes over the hold in a claim's answer, and updates its `until` in place from then on. */
  add(claim: QuotaClaim, name: string): void {
    const { hold } = claim;
    if (!hold || this.isClosed) return;
    if (!this.timer) this.schedule();
    let own = this.keys.get(name);
    if (!own) this.keys.set(name, (own = new OwnHolds(claim.another(0))));
    own.takenAt.set(hold, this.now());
    own.isIncomplete ||= hold.until === 0;
  }

  /** Lets go of the holds that a claim releases. It must wait if they are being moved. */
  remove({ releases }: QuotaClaim, name: string): Pending {
    const own = releases.length > 0 ? this.keys.get(name) : undefined;
    if (!own) return;
    for (const hold of releases) own.takenAt.delete(hold);
    return own.renewal;
  }

  /** Sends the renewal at once, so that it goes ahead of any later call. */
  renewIfDue(name: string): void {
    const own = this.keys.get(name);
    if (!own || own.renewal) return;
    const oldest = own.takenAt.values().next().value;
    // A key is forgotten only here, since one that has just had a hold will soon have another.
    if (oldest === undefined) return void this.keys.delete(name);
    const isDue = own.isIncomplete || this.now() - oldest >= RENEW_AFTER_MS;
    if (isDue && this.sender.isUp(name)) own.renewal = this.renew(own);
  }

  renewAllDue(): void {
    for (const name of this.keys.keys()) this.renewIfDue(name);
  }

  close(): void {
    this.isClosed = true;
    clearTimeout(this.timer);
    this.keys.clear();
  }

  /** A time that runs forward with the timer, even where a test's clock stands still or goes back. */
  private now(): number {
    const reading = this.clock();
    this.elapsedMs += Math.abs(reading - (this.lastReading ?? reading));
    this.lastReading = reading;
    return this.elapsedMs;
  }

  private schedule(): void {
    const due = this.now() + TICK_MS;
    this.timer = inBackground(TICK_MS, () => {
      this.elapsedMs = Math.max(this.now(), due);
      this.timer = undefined;
      if (this.keys.size > 0) this.schedule();
      this.renewAllDue();
    });
  }

  private async renew(own: OwnHolds): Promise<void> {
    const holds = [...own.takenAt.keys()];
    const claim = own.claim.another(holds.reduce((sum, { amount }) => sum + amount, 0));
    claim.releases = holds.map((hold) => ({ ...hold }));
    own.isIncomplete = false;
    const now = this.now();
    await this.sender.settle(claim);
    for (const hold of holds) {
      hold.until = claim.hold?.until ?? 0;
      if (own.takenAt.has(hold)) own.takenAt.set(hold, now);
    }
    own.isIncomplete ||= claim.degraded;
    own.renewal = undefined;
  }
}
