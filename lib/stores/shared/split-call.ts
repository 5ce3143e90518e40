import { type Claim, isRefused } from '../claim.js';
import { hasId, isQuota } from '../holds/quota-claim.js';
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
  settle(claims: readonly Claim[]): unknown;
  owe(claim: Claim, amount: number, time: number): void;
}

/**
 * A call whose keys lie in several partitions. Its parts are made on copies of its claims, since a
 * charge on a window has to be refundable until every part is known to fit.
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
      const needsReceipt = whole.operation === 'charge' && !isQuota(claim);
      if (needsReceipt && claim.spending === 'final') copy.spending = 'refundable';
      part.claims.push(copy);
      part.names.push(whole.names[index]);
      return copy;
    });
  }

  /** Sends every part. If one is refused or fails, the others of a charge are taken back, and so is all on quotas. */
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
    const { copies } = this;
    const { operation } = this.whole;
    const isCharge = operation === 'charge';
    const isVoid = hasFailed || (isCharge && isRefused(copies));
    const allFit = !isCharge || copies.every(({ retryAfterMs }) => retryAfterMs === 0);
    // A correction with an id is completed by its repeat.
    const isReversible = (claim: Claim): boolean =>
      isQuota(claim)
        ? claim.amount > 0 && (isCharge || !hasId(claim))
        : claim.receipt !== undefined;
    const charged = copies.filter(
      (claim) => isReversible(claim) && (isVoid || (claim.rule.dryRun && !allFit)),
    );
    const reversals = charged.map((claim) => claim.reversal(operation));
    await store.settle(reversals);
    charged.forEach((claim, index) => claim.takeBack(reversals[index]));
  }
}
