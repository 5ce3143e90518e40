import { type Call, Delivery, type Inquiry } from '../shared/driver.js';

/** Bounds the time for which one script holds up a server. */
export const MAX_SCRIPT_CLAIMS = 32;

/** One slot's batch. */
export interface SlotBatch {
  calls: readonly Call[];
  tag: string;
  delivery: Delivery;
  resolve(this: void, outcome: unknown): void;
}

/** The batches of several slots that travel to one node as one, and share its fate. */
export class MergedBatch extends Delivery {
  readonly parts: SlotBatch[];
  private claimCount: number;

  constructor(first: SlotBatch) {
    super(first.delivery.now, first.delivery.heard);
    this.parts = [first];
    this.claimCount = claimCountOf(first);
  }

  override noteDoubt(mayHaveApplied: boolean): void {
    for (const { delivery } of this.parts) delivery.noteDoubt(mayHaveApplied);
  }

  override noteInquiry(inquiry: Inquiry): void {
    let from = 0;
    for (const { calls, delivery } of this.parts) {
      const range = [from, (from += calls.length)];
      delivery.noteInquiry(async (asking) => {
        const verdict = await inquiry(asking);
        return typeof verdict === 'string' ? verdict : verdict.slice(...range);
      });
    }
  }

  /** Returns false if the part has to go with another merged batch. */
  add(part: SlotBatch): boolean {
    const claimCount = this.claimCount + claimCountOf(part);
    if (claimCount > MAX_SCRIPT_CLAIMS || part.delivery.now !== this.now) return false;
    this.claimCount = claimCount;
    this.parts.push(part);
    return true;
  }

  /** Returns all the calls. Copies take the place of those that are abandoned on the way. */
  allCalls(): Call[] {
    const all: Call[] = [];
    for (const { calls, delivery } of this.parts) {
      const at = all.push(...calls) - calls.length;
      delivery.whenAbandoned(() => {
        all.splice(at, calls.length, ...calls.map((call) => call.copy()));
        if (this.parts.every((part) => part.delivery.isAbandoned)) this.abandon();
      });
    }
    return all;
  }
}

function claimCountOf({ calls }: SlotBatch): number {
  return calls.reduce((sum, { claims }) => sum + claims.length, 0);
}
