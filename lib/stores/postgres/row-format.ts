import { PAGE_ITEMS } from '../../core/algorithms/charge-log.js';
import { SlidingWindow } from '../../core/algorithms/sliding-window.js';
import type { Tally } from '../../core/algorithms/tally.js';
import { TokenBucket } from '../../core/algorithms/token-bucket.js';

const FORMAT = 1;

/** A tally as stored format 1: a JSON list of whole numbers, of which the first is the format. */
export function encodeTally(tally: Tally, skewMs: number): string {
  const { time, used, limit, epoch, pending, blockedUntil } = tally;
  const fields = [FORMAT, time, used, limit, epoch, pending, blockedUntil, skewMs];
  if (tally instanceof TokenBucket) {
    fields.push(tally.refilled, tally.rateSince);
    for (const trough of tally.troughs) fields.push(trough.mark, trough.used, trough.refilled);
  } else if (tally instanceof SlidingWindow) {
    const { head, length, tail } = tally.log;
    const tailItems = ((length - 1) % PAGE_ITEMS) + 1;
    fields.push(head, length, tally.oldest, tally.newest);
    fields.push(...toSteps(tail.slice(0, tailItems * 2)));
  }
  return JSON.stringify(fields);
}

/** Fills a new tally from its row, and returns the row's skew. */
export function decodeTally(data: string, tally: Tally): number {
  const fields = JSON.parse(data) as number[];
  if (fields[0] !== FORMAT) throw new Error(`a row has the unknown stored format ${fields[0]}`);
  [, tally.time, tally.used, tally.limit, tally.epoch, tally.pending, tally.blockedUntil] = fields;
  const rest = fields.slice(8);
  if (tally instanceof TokenBucket) {
    [tally.refilled, tally.rateSince] = rest;
    for (let at = 2; at < rest.length; at += 3) {
      tally.troughs.push({ mark: rest[at], used: rest[at + 1], refilled: rest[at + 2] });
    }
  } else if (tally instanceof SlidingWindow) {
    [tally.log.head, tally.log.length, tally.oldest, tally.newest] = rest;
    if (tally.log.length > 0) tally.log.tail = fromSteps(rest.slice(4));
  }
  return fields[7];
}

export function encodePage(page: number[]): string {
  return JSON.stringify(toSteps(page));
}

export function decodePage(data: string): number[] {
  return fromSteps(JSON.parse(data) as number[]);
}

/** Each time after the first is written as its distance from the one before, which is short. */
function toSteps(page: number[]): number[] {
  return page.map((value, at) => (at % 2 === 0 && at > 0 ? value - page[at - 2] : value));
}

function fromSteps(steps: number[]): number[] {
  for (let at = 2; at < steps.length; at += 2) steps[at] += steps[at - 2];
  return steps;
}
