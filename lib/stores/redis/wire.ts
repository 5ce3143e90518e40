import { takeEpochs } from '../../core/algorithms/tally.js';
import { type Call, storedWindowOf } from '../shared/driver.js';
import type { Budget, Verdict } from '../store.js';

const KINDS = { 'fixed-window': 'fixed', 'sliding-window': 'sliding', 'token-bucket': 'bucket' };

export interface Envelope {
  /** Rises with each batch of a process. */
  serial: number;
  /** By the server's clock. After it the script does nothing. */
  deadline: number;
  patienceMs: number;
  now: number | undefined;
  laneKey: string;
  keyOf(this: void, name: string): string;
}

/** A batch in the form that the script takes. */
export interface Request {
  /** The lane, each key of the batch once, and then the hashes of their pages. */
  keys: string[];
  /**
   * One flat JSON list: the envelope; for each key its kind, its window and the position of its
   * pages; and for each call its operation, the number of its claims, and those.
   */
  input: string;
}

export interface Reply {
  serverTime: number;
  /** Absent if the batch came after its deadline and did nothing. */
  verdicts: Verdict[][] | undefined;
}

const NO_RECEIPT = { epoch: -1, mark: 0, time: 0, amount: 0 };

export function encode(calls: readonly Call[], envelope: Envelope): Request {
  const keys = [envelope.laneKey];
  const positions = new Map<string, number>();
  const budgets: Budget[] = [];
  const callFields: (number | string)[] = [];
  let claimCount = 0;
  for (const { operation, claims, names } of calls) {
    callFields.push(operation, claims.length);
    for (let index = 0; index < claims.length; index++) {
      const { budget, take, dryRun, limit, cost, pending, blockMs, receipt } = claims[index];
      let position = positions.get(names[index]);
      if (position === undefined) {
        positions.set(names[index], (position = keys.push(envelope.keyOf(names[index]))));
        budgets.push(budget);
      }
      callFields.push(position, take, dryRun ? 1 : 0, limit, cost, pending, blockMs);
      if (operation !== 'refund' && operation !== 'renew') continue;
      const { epoch, mark, time, amount } = receipt ?? NO_RECEIPT;
      callFields.push(epoch, mark, time, amount);
    }
    claimCount += claims.length;
  }

  const { serial, deadline, patienceMs, now = -1 } = envelope;
  const fields: (number | string)[] = [serial, deadline, patienceMs, now];
  fields.push(takeEpochs(claimCount), budgets.length);
  budgets.forEach((budget, index) => {
    const pages = budget.algorithm === 'sliding-window' ? keys.push(`${keys[index + 1]}:pages`) : 0;
    fields.push(
      budget.holdsSlots ? 'slots' : KINDS[budget.algorithm],
      storedWindowOf(budget),
      pages,
    );
  });
  return { keys, input: JSON.stringify(fields.concat(callFields)) };
}

/** A client may be set to give integers as strings. */
export function decode(calls: readonly Call[], reply: readonly (number | string)[]): Reply {
  let at = 0;
  const next = (): number => Number(reply[at++]);
  const serverTime = next();
  if (reply.length === 1) return { serverTime, verdicts: undefined };

  const verdicts = calls.map(({ operation, claims }) =>
    claims.map(({ take }): Verdict => {
      const wait = next();
      const remaining = next();
      const resetMs = next();
      const amount = next();
      const hasReceipt = take === 'refundable' && amount > 0 && operation !== 'refund';
      return {
        retryAfterMs: wait < 0 ? Infinity : wait,
        remaining,
        resetMs,
        amount,
        receipt: hasReceipt ? { epoch: next(), mark: next(), time: next(), amount } : undefined,
        degraded: false,
      };
    }),
  );
  return { serverTime, verdicts };
}
