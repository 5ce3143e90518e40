import type { Clock } from '../../core/clock.js';
import type { Claim, ClaimReceipt } from '../claim.js';
import { type Account, perform } from '../ledger.js';
import type { Operation } from '../store.js';
import { leftOfCharge } from './ageing.js';
import type { Call } from './driver.js';
import { type Failure, isDecision } from './failure.js';
import type { LastHeard } from './last-heard.js';
import type { Outbox } from './outbox.js';

/** Answers the calls that their server did not, and hands the outbox what that has to be told. */
export class Fallback {
  constructor(
    private readonly heard: LastHeard,
    private readonly outbox: Outbox,
    private readonly clock: Clock,
  ) {}

  /** @throws StoreUnavailableException If the call may not go on without the server. */
  answer(call: Call, failure: Failure): void {
    const { operation, claims, names } = call;
    failure.checkPassable(operation, claims);
    const now = this.clock();
    for (const claim of claims) claim.clearAnswer();
    if (isDecision(operation) && failure.kind === 'away') this.decide(call, failure, now);
    claims.forEach((claim, index) => {
      if (operation === 'overrun') this.overrun(claim, names[index], failure, now);
      if (operation === 'refund') this.refund(claim, names[index], failure, now);
      if (operation === 'renew') this.renew(claim, names[index], failure, now);
      claim.markDegraded();
    });
    this.heard.trim(now);
  }

  /** Refunds charges that were made locally, whether or not the server is back. */
  refundLocalCharges({ claims, names }: Call): void {
    const now = this.clock();
    claims.forEach((claim, index) => {
      this.perform('refund', [claim], [names[index]], now);
      const { local, time } = claim.corrects as ClaimReceipt;
      if (local === 'unanswered' && leftOfCharge(claim, claim.cost, time, now) > 0)
        this.outbox.lose(claim, -claim.cost);
      claim.markDegraded();
    });
    this.heard.trim(now);
  }

  private decide(call: Call, failure: Failure, now: number): void {
    const isLocal = ({ rule }: Claim): boolean => rule.onStoreError === 'local';
    const claims = call.claims.filter(isLocal);
    const names = call.names.filter((_, index) => isLocal(call.claims[index]));
    const blockEnds = claims.map(
      (claim, at) => this.open(claim, names[at], now).tally.blockedUntil,
    );
    this.perform(call.operation, claims, names, now);
    claims.forEach((claim, index) => {
      const blockEnd = now + claim.blockedMs;
      if (blockEnd > Math.max(blockEnds[index], now)) {
        this.outbox.block(claim, names[index], blockEnd);
      }
      this.record(claim, names[index], failure, now);
    });
  }

  private overrun(claim: Claim, name: string, failure: Failure, now: number): void {
    this.perform('overrun', [claim], [name], now);
    this.record(claim, name, failure, now);
    if (!failure.isRetriable) this.outbox.lose(claim, claim.cost);
  }

  private refund(claim: Claim, name: string, failure: Failure, now: number): void {
    if (failure.isRetriable) this.outbox.refund(claim, name);
    else this.outbox.lose(claim, -claim.cost);
    const local = this.correctHeardCharge('refund', claim, name, now);
    if (!local) return;
    claim.updateFrom(local);
    claim.amount = local.amount;
  }

  /** The answer has the old receipt if that is still good, and none if the charge may have moved. */
  private renew(claim: Claim, name: string, failure: Failure, now: number): void {
    const receipt = claim.corrects;
    const standIn = this.correctHeardCharge('renew', claim, name, now)?.receipt;
    if (receipt && standIn) receipt.standIn = standIn;
    if (!failure.mayHaveApplied) claim.receipt = receipt;
  }

  /** Makes a correction of the server's charge count in local decisions too. */
  private correctHeardCharge(
    operation: Operation,
    claim: Claim,
    name: string,
    now: number,
  ): Claim | undefined {
    const receipt = claim.corrects;
    const key = this.heard.find(name);
    if (!receipt || !key) return undefined;
    const { tally } = key.open(claim, now);
    const left = leftOfCharge(claim, receipt.amount, receipt.time, now + this.heard.serverLeadMs);
    const local = claim.another(Math.min(claim.cost, Math.ceil(left)));
    local.pending = claim.pending;
    if (receipt.standIn?.epoch === tally.epoch) local.corrects = receipt.standIn;
    else if (receipt.epoch === key.epoch) local.corrects = key.heardCharge;
    this.perform(operation, [local], [name], now);
    return local;
  }

  /** Sees to it that what was charged locally reaches the server, unless it may be there already. */
  private record(claim: Claim, name: string, failure: Failure, now: number): void {
    const { amount, receipt, budget } = claim;
    if (!receipt) {
      if (failure.isRetriable) this.outbox.owe(claim, name, amount, now);
      return;
    }
    if (failure.mayHaveApplied) receipt.local = 'unanswered';
    else receipt.local = failure.isRetriable && !budget.holdsSlots ? 'unsent' : 'private';
  }

  private open(claim: Claim, name: string, now: number): Account {
    return this.heard.findOrAdd(name).open(claim, now);
  }

  private perform(operation: Operation, claims: Claim[], names: string[], now: number): void {
    const open = (claim: Claim): Account => this.open(claim, names[claims.indexOf(claim)], now);
    perform({ open }, operation, claims, now);
  }
}
