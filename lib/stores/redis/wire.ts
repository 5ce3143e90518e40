import type { TallyKind } from '../../core/algorithms/algorithm.js';
import { takeEpochs } from '../../core/algorithms/tally.js';
import type { Budget, Claim, Spending } from '../claim.js';
import { isQuota, type QuotaClaim } from '../holds/quota-claim.js';
import { alertNumberOf, isMarker } from '../markers.js';
import { type Call, storedWindowOf } from '../shared/driver.js';
import type { Operation } from '../operation.js';
import { bookNameOf, ticketNameOf } from '../shared/key-name.js';
import { HOLD } from './script-holds.js';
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
/** Stands for `holdFor` in a settle that cancels an id. */
export const CANCELS = -1;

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
/** Follows each step on a quota, and is followed by the holds that it releases. */
export const PERIOD = new Layout({
  ...doubles('periodIndex', 'periodStart', 'periodEnd', 'periodKeptUntil', 'anchor', 'holdFor'),
  bookAt: 'H',
  ticketAt: 'H',
  releaseCount: 'H',
});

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

const NO_RECEIPT = { epoch: -1, mark: 0, time: 0, amount: 0 };

function hasRest(claim: Claim, operation: Operation): boolean {
  const { pending, blockMs, corrects, rate, limit } = claim;
  if (pending > 0 || blockMs > 0 || corrects !== undefined || rate !== limit) return true;
  if (claim.adjustment?.chargedAt !== undefined) return true;
  return operation === 'credit' || operation === 'alert' || claim.cost < 0;
}

function stepOf({ corrects, cost }: Claim, operation: Operation): number {
  if (operation !== 'settle' && operation !== 'record') return STEPS[operation];
  return corrects ? STEPS.refund : cost < 0 ? STEPS.credit : STEPS.overrun;
}

/** The holds that a claim releases, as the script's `ending` and `sum`, with one sum for each ending. */
function releasesOf({ releases }: QuotaClaim): number[] {
  if (releases.length <= 1) return releases.length ? [releases[0].until, releases[0].amount] : [];
  const sums = new Map<number, number>();
  for (const { until, amount } of releases) sums.set(until, (sums.get(until) ?? 0) + amount);
  return [...sums].flat();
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
  at = input.writeDoubleLE(claim.corrects ? time : chargedAt, at);
  return input.writeDoubleLE(amount, at);
}

/** What a step on a quota has beyond any other. */
interface QuotaStep {
  bookAt: number;
  ticketAt: number;
  releases: number[];
}

function writePeriod(
  input: Buffer,
  from: number,
  { calendar, ticket }: QuotaClaim,
  { bookAt, ticketAt, releases }: QuotaStep,
  time: number,
): number {
  const { index, start, end } = calendar.periodAt(time);
  let at = input.writeDoubleLE(index, from);
  at = input.writeDoubleLE(start, at);
  at = input.writeDoubleLE(end, at);
  at = input.writeDoubleLE(calendar.latestEndOf(index), at);
  at = input.writeDoubleLE(calendar.anchor, at);
  at = input.writeDoubleLE(ticket?.cancels ? CANCELS : (ticket?.holdForMs ?? 0), at);
  at = input.writeUInt16LE(bookAt, at);
  at = input.writeUInt16LE(ticketAt, at);
  at = input.writeUInt16LE(releases.length / 2, at);
  for (const number of releases) at = input.writeDoubleLE(number, at);
  return at;
}

export function encode(calls: readonly Call[], envelope: Envelope): Request {
  const keys: string[] = [];
  const byName = new Map<string, number>();
  const positionOf = (name: string): number => {
    let position = byName.get(name);
    // Lua counts from 1.
    if (position === undefined) byName.set(name, (position = keys.push(name)));
    return position;
  };
  const positions: number[] = [];
  const quotaSteps: QuotaStep[] = [];
  let size = ENVELOPE.bytes + STEP.bytes;
  for (const call of calls) {
    for (let index = 0; index < call.claims.length; index++) {
      const claim = call.claims[index];
      const name = call.names[index];
      let extra = hasRest(claim, call.operation) ? REST.bytes : 0;
      positions.push(positionOf(name));
      if (isQuota(claim)) {
        const bookName = bookNameOf(claim, name);
        const bookAt = positionOf(bookName);
        const ticketAt = claim.ticket ? positionOf(ticketNameOf(bookName, claim.ticket.id)) : 0;
        const releases = releasesOf(claim);
        quotaSteps[positions.length - 1] = { bookAt, ticketAt, releases };
        extra += PERIOD.bytes + (releases.length / 2) * HOLD.bytes;
      }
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

  const time = envelope.now ?? envelope.expectedTime;
  const pagePositions: number[] = [];
  let first = 0;
  const writeSteps = (callNumber: number, isCheck: boolean): void => {
    const call = calls[callNumber - 1];
    for (let index = isCheck ? 1 : 0; index < call.claims.length; index++) {
      const claim = call.claims[index];
      const { budget } = claim;
      const position = positions[first + index];
      const role = roleOf(claim, call);
      const needsRest = hasRest(claim, call.operation);
      if (budget.algorithm === 'sliding-window') {
        pagePositions[position] ??= keys.push(`${keys[position - 1]}:pages`);
      }
      const step = isCheck ? STEPS.check : stepOf(claim, call.operation);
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
      at = input.writeDoubleLE(Math.abs(claim.cost), at);
      if (needsRest) at = writeRest(input, at, claim, call.operation);
      if (isQuota(claim)) at = writePeriod(input, at, claim, quotaSteps[first + index], time);
    }
  };
  for (let callNumber = 1; callNumber <= calls.length; callNumber++) {
    const call = calls[callNumber - 1];
    if (isJoint(call)) writeSteps(callNumber, true);
    writeSteps(callNumber, false);
    first += call.claims.length;
  }
  return { keys, input };
}
