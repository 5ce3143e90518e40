import { type Claim, isRefused } from '../claim.js';
import { Call } from './driver.js';

/** Bounds the work of one script or transaction. */
export const MAX_CALL_CLAIMS = 64;

/** The claims of a call that can go to one partition together. */
export interface Part {
  partition: string;
  claims: Claim[];
  names: string[];
}

/** What a split call needs of its store. */
export interface PartSender {
  send(partition: string, call: Call): unknown;
  refund(claims: readonly Claim[]): unknown;
  owe(claim: Claim, amount: number, time: number): void;
}

/**
 * A call whose keys lie in several partitions. Its parts are made on copies of its claims, since a
 * charge has to be refundable until every part is known to fit.
 */
export class SplitCall {
  readonly parts: Part[] = [];

  private readonly copies: Claim[];

  constructor(
    private readonly whole: Call,
    partitions: string[],
  ) {
    const filling = new Map<string, Part>();
    this.copies = whole.claims.map((claim, index) => {
      const partition = partitions[index];
      let part = filling.get(partition);
      // The claims of an adjustment must stay with the marker before them.
      if (!part || (part.claims.length >= MAX_CALL_CLAIMS && !claim.adjustment)) {
        part = { partition, claims: [], names: [] };
        filling.set(partition, part);
        this.parts.push(part);
      }
      const copy = claim.copy();
      copy.clearAnswer();
      if (whole.operation === 'charge' && claim.spending === 'final') copy.spending = 'refundable';
      part.claims.push(copy);
      part.names.push(whole.names[index]);
      return copy;
    });
  }

  /** Sends every part. The parts of a charge are all taken back if one is refused or fails. */
  async run(store: PartSender): Promise<void> {
    const { operation, claims } = this.whole;
    const results = await Promise.allSettled(
      this.parts.map(async (part) =>
        store.send(part.partition, new Call(operation, part.claims, part.names)),
      ),
    );
    const failure = results.find((result) => result.status === 'rejected');
    await this.takeBackUnlessAllFit(store, failure !== undefined);
    claims.forEach((claim, index) => {
      const copy = this.copies[index];
      claim.takeAnswer(copy);
      if (claim.spending === 'refundable' && copy.amount > 0) return;
      claim.receipt = undefined;
      if (copy.receipt?.local === 'unsent') store.owe(claim, copy.amount, copy.receipt.time);
    });
    if (failure) throw failure.reason;
  }

  private async takeBackUnlessAllFit(store: PartSender, hasFailed: boolean): Promise<void> {
    const isVoid = hasFailed || isRefused(this.copies);
    const allFit = this.copies.every(({ retryAfterMs }) => retryAfterMs === 0);
    const charged = this.copies.filter(
      ({ receipt, rule }) => receipt && (isVoid || (rule.dryRun && !allFit)),
    );
    const reversals = charged.map((claim) => claim.reversal());
    await store.refund(reversals);
    charged.forEach((claim, index) => {
      const reversal = reversals[index];
      if (!reversal.degraded || reversal.amount > 0) claim.updateFrom(reversal);
      claim.amount = 0;
    });
  }
}
