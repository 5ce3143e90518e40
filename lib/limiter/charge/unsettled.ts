import { inBackground } from '../../core/background.js';
import type { RuleClaim } from '../../policy/rule.js';

const LONGEST_OPEN_MS = 3_600_000;
const MAX_OPEN = 10_000;

interface OpenCharge {
  /** Takes what it holds to be final. It may still be settled afterwards. */
  expire(): unknown;
  forgetLocal(reset: readonly RuleClaim[]): void;
}

/**
 * The open charges whose final cost somebody waits to hear of. Nothing tells that one will never be
 * settled, so it expires after an hour, or when too many are open.
 */
export class Unsettled {
  private readonly timers = new Map<OpenCharge, NodeJS.Timeout>();

  get charges(): OpenCharge[] {
    return [...this.timers.keys()];
  }

  note(charge: OpenCharge, isOpen: boolean): void {
    const { timers } = this;
    const timer = timers.get(charge);
    if (timer && !isOpen) {
      clearTimeout(timer);
      timers.delete(charge);
    } else if (!timer && isOpen) {
      if (timers.size === MAX_OPEN) this.expire(timers.keys().next().value as OpenCharge);
      timers.set(
        charge,
        inBackground(LONGEST_OPEN_MS, () => this.expire(charge)),
      );
    }
  }

  /** Returns whether there were any. */
  expireAll(): boolean {
    const { charges } = this;
    for (const charge of charges) this.expire(charge);
    return charges.length > 0;
  }

  private expire(charge: OpenCharge): void {
    this.note(charge, false);
    charge.expire();
  }
}
