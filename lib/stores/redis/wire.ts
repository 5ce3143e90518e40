import { takeEpochs } from '../../core/algorithms/tally.js';
import { type Call, storedWindowOf } from '../shared/driver.js';
import type { Budget, Claim, Verdict } from '../store.js';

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

export function encode(calls: readonly Call[], envelope: Envelope): Request {
  const keys = [envelope.laneKey];
  const positions = new Map<string, number>();
  const budgets: Budget[] = [];
  let claimCount = 0;
  let callFields = '';
  for (const { operation, claims, names } of calls) {
    callFields += `,"${operation}",${claims.length}`;
    for (let index = 0; index < claims.length; index++) {
      const claim = claims[index];
      let position = positions.get(names[index]);
      if (position === undefined) {
        positions.set(names[index], (position = keys.push(envelope.keyOf(names[index]))));
        budgets.push(claim.budget);
      }
      const { take, dryRun, limit, cost, pending, blockMs } = claim;
      callFields += `,${position},"${take}",${dryRun ? 1 : 0},${limit},${cost},${pending},${blockMs}`;
      if (operation === 'refund' || operation === 'renew') callFields += receiptFields(claim);
    }
    claimCount += claims.length;
  }

  const { serial, deadline, patienceMs, now = -1 } = envelope;
  let input = `[${serial},${deadline},${patienceMs},${now},${takeEpochs(claimCount)},${budgets.length}`;
  budgets.forEach((budget, index) => {
    const pages = budget.algorithm === 'sliding-window' ? keys.push(`${keys[index + 1]}:pages`) : 0;
    const kind = budget.holdsSlots ? 'slots' : KINDS[budget.algorithm];
    input += `,"${kind}",${storedWindowOf(budget)},${pages}`;
  });
  return { keys, input: `${input}${callFields}]` };
}

function receiptFields({ receipt }: Claim): string {
  return receipt
    ? `,${receipt.epoch},${receipt.mark},${receipt.time},${receipt.amount}`
    : ',-1,0,0,0';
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
