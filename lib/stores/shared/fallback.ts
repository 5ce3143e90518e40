import type { Clock } from '../../core/clock.js';
import type { Claim, ClaimReceipt } from '../claim.js';
import { isQuota, type QuotaClaim } from '../holds/quota-claim.js';
import { perform } from '../ledger.js';
import type { Operation } from '../operation.js';
import { leftOfCharge } from './ageing.js';
import { Correction } from './correction.js';
import type { Call } from './driver.js';
import { type Failure, isDecision } from './failure.js';
import { type LastHeard, type LocalAccount, localAccounts } from './last-heard.js';
import type { Outbox } from './outbox.js';
import { QuotaDelivery } from './quota-delivery.js';

/** Answers the calls that their server did not, and hands the outbox what that has to be told. */
export class Fallback {
  private readonly quotas: QuotaDelivery;

  constructor(
    private readonly heard: LastHeard,
    private readonly outbox: Outbox,
    private readonly clock: Clock,
  ) {
    this.quotas = new QuotaDelivery(outbox);
  }

  /** @throws StoreUnavailableException If the call may not go on without the server. */
  answer(call: Call, failure: Failure): void {
    const { operation, claims, names } = call;
    const now = this.clock();
    for (const claim of claims) claim.clearAnswer();
    this.quotas.undo(call, failure);
    failure.checkPassable(operation, claims);
    if (isDecision(operation) && failure.kind === 'away') this.decide(call, failure, now);
    claims.forEach((claim, index) => {
      if (operation === 'renew') this.renew(claim, names[index], failure, now);
      else if (operation === 'settle') this.settle(call, index, failure, now);
      claim.markDegraded();
    });
    this.heard.trim(now);
  }

  /** Refunds charges on windows that were made locally, whether or not the server is back. */
  refundLocalCharges({ claims, names }: Call): void {
    const now = this.clock();
    claims.forEach((claim, index) => {
      this.perform('settle', [claim], [names[index]], now);
      const { local, time } = claim.corrects as ClaimReceipt;
      if (local === 'unanswered' && leftOfCharge(claim, claim.cost, time, now) > 0)
        this.outbox.lose(claim, -claim.cost, 'dropped');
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
      if (isQuota(claim)) this.quotas.charge(claim, names[index]);
      else this.record(claim, names[index], failure, now);
    });
  }

  private settle({ claims, names }: Call, index: number, failure: Failure, now: number): void {
    const [claim, name] = [claims[index], names[index]];
    if (isQuota(claim)) {
      this.settleHeardQuota(claim, name, now);
      this.quotas.settle(claim, name, failure, index);
    } else if (claim.corrects) this.refund(claim, name, failure, index, now);
    else this.overrun(claim, name, failure, index, now);
  }

  private overrun(claim: Claim, name: string, failure: Failure, index: number, now: number): void {
    this.perform('settle', [claim], [name], now);
    this.record(claim, name, failure, now);
    if (failure.isRetriable) return;
    const { cost, budget } = claim;
    failure.trace(index, (outcome) => {
      if (outcome === 'dropped' || outcome === 'unknown') this.outbox.lose(claim, cost, outcome);
      else if (outcome === 'unapplied' && !budget.holdsSlots)
        this.outbox.owe(claim, name, cost, now);
    });
  }

  private refund(claim: Claim, name: string, failure: Failure, index: number, now: number): void {
    const correction = new Correction(claim.copy());
    failure.trace(index, (outcome) => this.outbox.conclude(correction, name, outcome));
    const local = this.correctHeardCharge('settle', claim, name, now);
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
    this.perform(local.corrects ? operation : 'read', [local], [name], now);
    return local;
  }

  /** The same for a quota. */
  private settleHeardQuota(claim: QuotaClaim, name: string, now: number): void {
    if (claim.rule.onStoreError !== 'local') return;
    const local = claim.copy();
    local.releases = claim.releases.map((hold) => ({ ...hold, until: Infinity }));
    this.perform('settle', [local], [name], now);
    claim.updateFrom(local);
  }

  /** Sees to it that what a window was charged locally reaches the server, unless it may be there already. */
  private record(claim: Claim, name: string, failure: Failure, now: number): void {
    const { amount, receipt, budget } = claim;
    if (!receipt) {
      if (failure.isRetriable) this.outbox.owe(claim, name, amount, now);
      return;
    }
    if (failure.mayHaveApplied) receipt.local = 'unanswered';
    else receipt.local = failure.isRetriable && !budget.holdsSlots ? 'unsent' : 'private';
  }

  private open(claim: Claim, name: string, now: number): LocalAccount {
    return this.heard.findOrAdd(name).open(claim, now);
  }

  private perform(operation: Operation, claims: Claim[], names: string[], now: number): void {
    const open = (claim: Claim): LocalAccount =>
      this.open(claim, names[claims.indexOf(claim)], now);
    perform(localAccounts(open), operation, claims, now);
  }
}
