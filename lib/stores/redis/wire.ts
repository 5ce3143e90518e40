import type { TallyKind } from '../../core/algorithms/algorithm.js';
import { endOfCount } from '../../core/algorithms/quota.js';
import { takeEpochs } from '../../core/algorithms/tally.js';
import type { Calendar } from '../../core/calendar.js';
import type { Budget, Claim, Spending } from '../claim.js';
import { alertNumberOf, isMarker } from '../markers.js';
import { type Call, storedWindowOf } from '../shared/driver.js';
import type { Operation } from '../store.js';
import { doubles, Layout } from './script-kind.js';

/**
 * The script relies on the order: up to `peek` they work out a wait, and only those after `overrun`
 * can give anything back.
 */
export const STEPS = {
  end: 0,
  check: 1,
  charge: 2,
  peek: 3,
  overrun: 4,
  refund: 5,
  renew: 6,
  reset: 7,
  block: 8,
  credit: 9,
  read: 10,
  alert: 11,
  unblock: 12,
};
export const TAKES: Record<Spending, number> = { nothing: 0, final: 1, refundable: 2 };
/** From `log` on they are sliding windows. */
export const KINDS = { fixed: 0, bucket: 1, quota: 2, log: 3, slots: 4 };
/** A `marked` claim follows a `marker`. From `enforced` on, the claims of a call go together. */
export const ROLES = { alone: 0, marker: 1, marked: 2, enforced: 3, dryRun: 4 };
/** Numbers in a reply that no amount or time can be. See {@link decode}. */
export const SIGNS = { endless: -1, hasOutcome: -2, hasNotes: -3, hasFault: -4 };

export const ENVELOPE = new Layout({
  ...doubles('serial', 'deadline', 'givenTime', 'firstEpoch'),
  keyCount: 'H',
});
export const STEP = new Layout({
  operation: 'B',
  take: 'B',
  role: 'B',
  hasRest: 'B',
  wantedKind: 'B',
  callNumber: 'H',
  wanted: 'H',
  wantedPages: 'H',
  ...doubles('wantedWindow', 'claimLimit', 'cost'),
});
/** Follows the few steps that need it. An alert's number goes as the mark, `chargedAt` as the time. */
export const REST = new Layout(
  doubles('claimPending', 'block', 'rate', 'receiptEpoch', 'receiptMark', 'chargeTime', 'charged'),
);
/** Follows each step on a quota. */
export const PERIOD = new Layout(
  doubles('periodIndex', 'periodStart', 'periodEnd', 'periodKeptUntil', 'anchor'),
);

const STEP_OF_OPERATION: Record<Operation, number> = { ...STEPS, record: STEPS.overrun };

const KIND_OF_ALGORITHM: Record<TallyKind, number> = {
  'fixed-window': KINDS.fixed,
  'token-bucket': KINDS.bucket,
  'sliding-window': KINDS.log,
  quota: KINDS.quota,
};

export interface Envelope {
  /** Rises with each batch of a process. */
  serial: number;
  /** By the server's clock. After it the script does nothing. */
  deadline: number;
  /**
   * The best guess of the server's clock. If that is in another period of some quota, the script
   * does nothing.
   */
  expectedTime: number;
  now: number | undefined;
  laneKey: string;
}

/** A batch in the form that the script takes. */
export interface Request {
  /** Each key of the batch once, the lane, and then the hashes of the keys' pages. */
  keys: string[];
  /** The envelope, the steps, and a step of zeros. */
  input: Buffer;
}

export interface Reply {
  serverTime: number;
  /** False if the batch did nothing, and has to be encoded again for the server's time. */
  wasApplied: boolean;
}

const NO_RECEIPT = { epoch: -1, mark: 0, time: 0, amount: 0 };

function hasRest(claim: Claim, operation: Operation): boolean {
  const { pending, blockMs, corrects, rate, limit } = claim;
  if (pending > 0 || blockMs > 0 || corrects !== undefined || rate !== limit) return true;
  return operation === 'credit' || operation === 'alert';
}

/** The claims of a charge go together, so all but the first are checked before that is charged. */
function isJoint({ operation, claims }: Call): boolean {
  return operation === 'charge' && claims.length > 1;
}

function roleOf(claim: Claim, call: Call): number {
  if (isJoint(call)) return claim.rule.dryRun ? ROLES.dryRun : ROLES.enforced;
  if (!isMarker(call.claims[0])) return ROLES.alone;
  return isMarker(claim) ? ROLES.marker : ROLES.marked;
}

function kindOf({ holdsSlots, algorithm }: Budget): number {
  return holdsSlots ? KINDS.slots : KIND_OF_ALGORITHM[algorithm];
}

function writeRest(input: Buffer, from: number, claim: Claim, operation: Operation): number {
  const { epoch, mark, time, amount } = claim.corrects ?? NO_RECEIPT;
  const chargedAt = claim.adjustment?.chargedAt ?? Infinity;
  let at = input.writeDoubleLE(claim.pending, from);
  at = input.writeDoubleLE(claim.blockMs, at);
  at = input.writeDoubleLE(claim.rate, at);
  at = input.writeDoubleLE(epoch, at);
  at = input.writeDoubleLE(operation === 'alert' ? alertNumberOf(claim) : mark, at);
  at = input.writeDoubleLE(operation === 'credit' ? chargedAt : time, at);
  return input.writeDoubleLE(amount, at);
}

function writePeriod(input: Buffer, from: number, calendar: Calendar, time: number): number {
  const { index, start, end } = calendar.periodAt(time);
  let at = input.writeDoubleLE(index, from);
  at = input.writeDoubleLE(start, at);
  at = input.writeDoubleLE(end, at);
  at = input.writeDoubleLE(calendar.latestEndOf(index), at);
  return input.writeDoubleLE(calendar.anchor, at);
}

export function encode(calls: readonly Call[], envelope: Envelope): Request {
  const keys: string[] = [];
  const byName = new Map<string, number>();
  const positions: number[] = [];
  let size = ENVELOPE.bytes + STEP.bytes;
  for (const call of calls) {
    for (let index = 0; index < call.claims.length; index++) {
      const claim = call.claims[index];
      const name = call.names[index];
      // Lua counts from 1.
      let position = byName.get(name);
      if (position === undefined) byName.set(name, (position = keys.push(name)));
      positions.push(position);
      const extra =
        (hasRest(claim, call.operation) ? REST.bytes : 0) + (claim.calendar ? PERIOD.bytes : 0);
      size += (index > 0 && isJoint(call) ? 2 : 1) * (STEP.bytes + extra);
    }
  }

  const input = Buffer.allocUnsafe(size).fill(0);
  let at = input.writeDoubleLE(envelope.serial, 0);
  at = input.writeDoubleLE(envelope.deadline, at);
  at = input.writeDoubleLE(envelope.now ?? -1, at);
  at = input.writeDoubleLE(takeEpochs(positions.length), at);
  at = input.writeUInt16LE(keys.length, at);
  keys.push(envelope.laneKey);

  const pagePositions: number[] = [];
  let first = 0;
  const writeSteps = (step: number, callNumber: number, from: number): void => {
    const call = calls[callNumber - 1];
    for (let index = from; index < call.claims.length; index++) {
      const claim = call.claims[index];
      const { budget, calendar } = claim;
      const position = positions[first + index];
      const role = roleOf(claim, call);
      const needsRest = hasRest(claim, call.operation);
      if (budget.algorithm === 'sliding-window') {
        pagePositions[position] ??= keys.push(`${keys[position - 1]}:pages`);
      }
      input[at++] = role === ROLES.marker ? STEPS.charge : step;
      input[at++] = TAKES[claim.spending];
      input[at++] = role;
      input[at++] = needsRest ? 1 : 0;
      input[at++] = kindOf(budget);
      at = input.writeUInt16LE(callNumber, at);
      at = input.writeUInt16LE(position, at);
      at = input.writeUInt16LE(pagePositions[position] ?? 0, at);
      at = input.writeDoubleLE(storedWindowOf(budget), at);
      at = input.writeDoubleLE(claim.limit, at);
      at = input.writeDoubleLE(claim.cost, at);
      if (needsRest) at = writeRest(input, at, claim, call.operation);
      if (calendar) at = writePeriod(input, at, calendar, envelope.now ?? envelope.expectedTime);
    }
  };
  for (let callNumber = 1; callNumber <= calls.length; callNumber++) {
    const call = calls[callNumber - 1];
    if (isJoint(call)) writeSteps(STEPS.check, callNumber, 1);
    writeSteps(STEP_OF_OPERATION[call.operation], callNumber, 0);
    first += call.claims.length;
  }
  return { keys, input };
}

/** A client may be set to give integers as strings. */
class ReplyReader {
  private at = 0;

  constructor(private readonly items: readonly (number | string)[]) {}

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
export function decode(calls: readonly Call[], reply: readonly (number | string)[]): Reply {
  const reader = new ReplyReader(reply);
  const serverTime = reader.number();
  if (reply.length === 1) return { serverTime, wasApplied: false };

  const storeTime = reader.number();
  for (const call of calls) call.fault = undefined;
  while (reader.takes(SIGNS.hasFault)) calls[reader.number() - 1].fault = new Error(reader.text());
  for (const { operation, claims, fault } of calls) {
    if (fault) continue;
    for (const claim of claims) readAnswer(reader, claim, operation, storeTime);
  }
  return { serverTime, wasApplied: true };
}

/** Most claims move their whole cost with no wait and no block, so the reply leaves that out. */
function readAnswer(reader: ReplyReader, claim: Claim, operation: Operation, time: number): void {
  claim.clearAnswer();
  claim.amount = claim.cost;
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
  claim.used = reader.number();
  claim.inUseMs = reader.duration();

  const { spending, amount, calendar } = claim;
  const isGivenBack = (operation === 'refund' || operation === 'credit') && !isMarker(claim);
  if (spending === 'refundable' && amount > 0 && !isGivenBack) {
    claim.receipt = {
      epoch: reader.number(),
      mark: reader.number(),
      time: reader.number(),
      amount,
    };
  }
  if (!calendar) return;
  claim.period = calendar.periodAt(time);
  if (periodsAhead === 0) return;
  claim.inUseMs = endOfCount(calendar, claim.period.index + periodsAhead, time) - time;
  const isSpent = claim.retryAfterMs > 0 && claim.used + claim.cost > claim.limit;
  if (isSpent) claim.retryAfterMs = Math.max(claim.retryAfterMs, claim.inUseMs);
}
