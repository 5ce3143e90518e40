import { PAGE_ITEMS } from '../../core/algorithms/charge-log.js';
import { Counter } from '../../core/algorithms/counter.js';
import { Quota } from '../../core/algorithms/quota.js';
import { SlidingWindow } from '../../core/algorithms/sliding-window.js';
import type { Tally } from '../../core/algorithms/tally.js';
import { TokenBucket } from '../../core/algorithms/token-bucket.js';

export const FORMAT = 1;

/** The format and the fields that every algorithm has. */
const COMMON_FIELDS = 8;

/** Stands for the expiry of a lifetime quota. */
const NEVER = -1;

const WHOLE = '(?:0|-?[1-9]\\d{0,15})';
const LEADING_NUMBER = /^\[(\d{1,16})[,\]]/;
const WHOLE_NUMBERS = new RegExp(`^\\[${WHOLE}(?:,${WHOLE})*\\]$`);

/** A record is damaged or has a later format. Only the calls on its key fail. */
export class UnreadableRecordError extends Error {}

/** A tally as stored format 1: a JSON list of whole numbers, of which the first is the format. */
export function encodeTally(tally: Tally, skewMs: number): string {
  const { time, used, epoch, pending, blockedUntil } = tally;
  const limit = tally instanceof Counter ? limitOrCredit(tally) : tally.limit;
  const fields = [FORMAT, time, used, limit, epoch, pending, blockedUntil, skewMs];
  if (tally instanceof TokenBucket) {
    fields.push(tally.refilled, tally.rateSince);
    for (const trough of tally.troughs) fields.push(trough.mark, trough.used, trough.refilled);
  } else if (tally instanceof SlidingWindow) {
    const { head, length, tail } = tally.log;
    fields.push(head, length, tally.oldest, tally.newest);
    fields.push(...toSteps(tail.slice(0, tailSizeOf(length))));
  } else if (tally instanceof Quota) {
    const { index, chargedAt, keptUntil, alerts } = tally;
    fields.push(index, chargedAt, keptUntil < Infinity ? keptUntil : NEVER, ...alerts);
  }
  return JSON.stringify(fields);
}

/** The numbers of a record, of which the first is its format. */
export function fieldsOf(data: string): number[] {
  const format = Number(LEADING_NUMBER.exec(data)?.[1]);
  checkRecord(!Number.isNaN(format));
  if (format !== FORMAT)
    throw new UnreadableRecordError(`a record has the unknown stored format ${format}`);
  return numbersIn(data);
}

/** Fills a new tally from its record, and returns the record's skew. */
export function decodeTally(data: string, tally: Tally): number {
  const fields = fieldsOf(data);
  checkRecord(fields.length >= COMMON_FIELDS);
  [, tally.time, tally.used, tally.limit, tally.epoch, tally.pending, tally.blockedUntil] = fields;
  const rest = fields.slice(COMMON_FIELDS);
  if (tally instanceof TokenBucket) {
    checkRecord(rest.length % 3 === 2);
    [tally.refilled, tally.rateSince] = rest;
    for (let at = 2; at < rest.length; at += 3) {
      tally.troughs.push({ mark: rest[at], used: rest[at + 1], refilled: rest[at + 2] });
    }
  } else if (tally instanceof SlidingWindow) {
    [tally.log.head, tally.log.length, tally.oldest, tally.newest] = rest;
    checkRecord(rest.length === 4 + tailSizeOf(tally.log.length));
    if (tally.log.length > 0) tally.log.tail = fromSteps(rest.slice(4));
  } else if (tally instanceof Quota) {
    checkRecord(rest.length >= 3);
    [tally.index, tally.chargedAt, tally.keptUntil, ...tally.alerts] = rest;
    if (tally.keptUntil === NEVER) tally.keptUntil = Infinity;
  } else {
    checkRecord(rest.length === 0);
  }
  if (tally instanceof Counter && tally.limit < 0) readCredit(tally);
  return fields[7];
}

/** No shared store reads a counter's limit, so its last credit takes that place, below 0. */
function limitOrCredit({ limit, olderUse, generation }: Counter): number {
  return olderUse < Infinity ? -1 - (olderUse * 2 + generation) : limit;
}

function readCredit(tally: Counter): void {
  const credit = -1 - tally.limit;
  tally.generation = credit % 2;
  tally.olderUse = Math.floor(credit / 2);
  tally.limit = 0;
}

export function encodePage(page: number[]): string {
  return JSON.stringify(toSteps(page));
}

export function decodePage(data: string): number[] {
  const steps = numbersIn(data);
  checkRecord(steps.length === PAGE_ITEMS * 2);
  return fromSteps(steps);
}

/** A record goes back into SQL as it is, and anybody who can write the table may have made it. */
function numbersIn(data: string): number[] {
  checkRecord(WHOLE_NUMBERS.test(data));
  return JSON.parse(data) as number[];
}

export function checkRecord(isSound: boolean): void {
  if (!isSound)
    throw new UnreadableRecordError('a record is not in a stored format of this package');
}

/** How many numbers the last page of a log has. */
function tailSizeOf(length: number): number {
  return (((length - 1) % PAGE_ITEMS) + 1) * 2;
}

/** Each time after the first is written as its distance from the one before, which is short. */
function toSteps(page: number[]): number[] {
  return page.map((value, at) => (at % 2 === 0 && at > 0 ? value - page[at - 2] : value));
}

function fromSteps(steps: number[]): number[] {
  for (let at = 2; at < steps.length; at += 2) steps[at] += steps[at - 2];
  return steps;
}
