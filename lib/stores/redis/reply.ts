import { endOfCount } from '../../core/algorithms/quota.js';
import type { Claim } from '../claim.js';
import { isQuota, type QuotaClaim } from '../holds/quota-claim.js';
import { isMarker } from '../markers.js';
import type { Operation } from '../operation.js';
import type { Call } from '../shared/driver.js';

/** Numbers in a reply that no amount or time can be. See {@link decode}. */
export const SIGNS = { endless: -1, hasOutcome: -2, hasNotes: -3, hasFault: -4, hasHolds: -5 };

/** What the script returns. It starts with the server's time. */
export type Reply = readonly (number | string)[];

/** Whether the batch did nothing, and has to be encoded again for the server's time. */
export function isTurnedBack(reply: Reply): boolean {
  return reply.length === 1;
}

/** Whether it is the reply to a batch of no calls. */
export function isEmptyReply(reply: Reply): boolean {
  return reply.length === 2;
}

/** A client may be set to give integers as strings. */
class ReplyReader {
  private at = 0;

  constructor(private readonly items: Reply) {}

  /** Passes over the sign if it comes next. */
  takes(sign: number): boolean {
    const isNext = Number(this.items[this.at]) === sign;
    if (isNext) this.at++;
    return isNext;
  }

  number(): number {
    return Number(this.items[this.at++]);
  }

  duration(): number {
    const duration = this.number();
    return duration === SIGNS.endless ? Infinity : duration;
  }

  text(): string {
    return String(this.items[this.at++]);
  }
}

/**
 * Writes the answers into the claims. A reply has the server's time and the time of the decisions.
 * Then come the calls that failed, each as `hasFault`, its number and its reason, and then the
 * claims of the other calls.
 */
export function decode(calls: readonly Call[], reply: Reply): void {
  const reader = new ReplyReader(reply);
  reader.number();
  const storeTime = reader.number();
  for (const call of calls) call.fault = undefined;
  while (reader.takes(SIGNS.hasFault)) calls[reader.number() - 1].fault = new Error(reader.text());
  for (const { operation, claims, fault } of calls) {
    if (fault) continue;
    for (const claim of claims) readAnswer(reader, claim, operation, storeTime);
  }
}

/** Most claims move their whole cost with no wait and no block, so the reply leaves that out. */
function readAnswer(reader: ReplyReader, claim: Claim, operation: Operation, time: number): void {
  claim.clearAnswer();
  claim.amount = Math.abs(claim.cost);
  if (reader.takes(SIGNS.hasOutcome)) {
    claim.retryAfterMs = reader.duration();
    claim.amount = reader.number();
    claim.blockedMs = reader.number();
  }
  let periodsAhead = 0;
  if (reader.takes(SIGNS.hasNotes)) {
    if (reader.number() === 1) claim.markRepeat();
    periodsAhead = reader.number();
  }
  if (isQuota(claim)) return readQuota(reader, claim, time, periodsAhead);
  claim.used = reader.number();
  claim.inUseMs = reader.duration();

  const { spending, amount, corrects } = claim;
  const isGivenBack =
    operation === 'settle' ? corrects !== undefined : operation === 'credit' && !isMarker(claim);
  if (spending === 'refundable' && amount > 0 && !isGivenBack) {
    claim.receipt = {
      epoch: reader.number(),
      mark: reader.number(),
      time: reader.number(),
      amount,
    };
  }
}

function readQuota(
  reader: ReplyReader,
  claim: QuotaClaim,
  time: number,
  periodsAhead: number,
): void {
  const { calendar, ticket, amount } = claim;
  claim.time = time;
  claim.period = calendar.periodAt(time);
  if (reader.takes(SIGNS.hasHolds)) {
    claim.held = reader.number();
    claim.leased = reader.number();
    const stamp = reader.number();
    if (stamp > 0 && ticket) claim.time = stamp;
    else if (stamp > 0) claim.hold = { until: stamp, amount, hasId: false };
  }
  const use = reader.number();
  claim.used = use + claim.held;
  claim.inUseMs = reader.duration();
  if (use === 0 && claim.held > 0) claim.inUseMs = claim.period.end - time;
  if (periodsAhead === 0) return;
  claim.inUseMs = endOfCount(calendar, claim.period.index + periodsAhead, time) - time;
  const isSpent = claim.retryAfterMs > 0 && claim.isExhausted && !claim.isRepeat;
  if (isSpent) claim.retryAfterMs = Math.max(claim.retryAfterMs, claim.inUseMs);
}
