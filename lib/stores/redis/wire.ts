import { takeEpochs } from '../../core/algorithms/tally.js';
import { type Call, storedWindowOf } from '../shared/driver.js';
import type { Budget, Operation, Take, Verdict } from '../store.js';

// The numbers by which the script knows these.
const OPERATIONS: Record<Operation, number> = {
  charge: 0,
  peek: 1,
  overrun: 2,
  refund: 3,
  renew: 4,
  reset: 5,
  block: 6,
};
const KINDS = { 'fixed-window': 0, 'sliding-window': 1, 'token-bucket': 2, slots: 3 };
const TAKES: Record<Take, number> = { nothing: 0, final: 1, refundable: 2 };
const DONE = 0;

const HEADER_BYTES = 42;
const TALLY_BYTES = 9;
const CALL_BYTES = 2;
const MOST_CLAIM_BYTES = 68;

export interface Envelope {
  /** Rises with each batch of a process. */
  serial: number;
  /** By the server's clock. After it the script does nothing. */
  deadline: number;
  patienceMs: number;
  now: number | undefined;
}

/** A batch in the form that the script takes. */
export interface Request {
  /** Each key of the batch once. */
  names: string[];
  /** Those of `names` that also have a hash of pages. */
  pagedNames: string[];
  /** Little-endian, with every amount a double, since Lua would round it as text. */
  input: Buffer;
}

export interface Reply {
  serverTime: number;
  /** Absent if the batch came after its deadline and did nothing. */
  verdicts: Verdict[][] | undefined;
}

export function encode(calls: readonly Call[], envelope: Envelope): Request {
  const positions = new Map<string, number>();
  const budgets: Budget[] = [];
  const names: string[] = [];
  const claimPositions: number[] = [];
  for (const call of calls) {
    call.names.forEach((name, index) => {
      let position = positions.get(name);
      if (position === undefined) {
        positions.set(name, (position = names.push(name)));
        budgets.push(call.claims[index].budget);
      }
      claimPositions.push(position);
    });
  }

  const out = Buffer.allocUnsafe(
    HEADER_BYTES +
      names.length * TALLY_BYTES +
      calls.length * CALL_BYTES +
      claimPositions.length * MOST_CLAIM_BYTES,
  );
  let at = out.writeDoubleLE(envelope.serial, 0);
  at = out.writeDoubleLE(envelope.deadline, at);
  at = out.writeDoubleLE(envelope.patienceMs, at);
  at = out.writeDoubleLE(envelope.now ?? -1, at);
  at = out.writeDoubleLE(takeEpochs(claimPositions.length), at);
  at = out.writeUInt16LE(names.length, at);
  for (const budget of budgets) {
    out[at++] = KINDS[budget.holdsSlots ? 'slots' : budget.algorithm];
    at = out.writeDoubleLE(storedWindowOf(budget), at);
  }
  let written = 0;
  for (const { operation, claims } of calls) {
    out[at++] = OPERATIONS[operation];
    out[at++] = claims.length;
    for (const claim of claims) {
      at = out.writeUInt16LE(claimPositions[written++], at);
      out[at++] = TAKES[claim.take];
      out[at++] = claim.dryRun ? 1 : 0;
      at = out.writeDoubleLE(claim.limit, at);
      at = out.writeDoubleLE(claim.cost, at);
      at = out.writeDoubleLE(claim.pending, at);
      at = out.writeDoubleLE(claim.blockMs, at);
      if (operation !== 'refund' && operation !== 'renew') continue;
      const { epoch = -1, mark = 0, time = 0, amount = 0 } = claim.receipt ?? {};
      for (const field of [epoch, mark, time, amount]) at = out.writeDoubleLE(field, at);
    }
  }
  const pagedNames = names.filter((_, index) => budgets[index].algorithm === 'sliding-window');
  return { names, pagedNames, input: out.subarray(0, at) };
}

/** A client may be set to give integers as strings. */
export function decode(calls: readonly Call[], reply: readonly (number | string)[]): Reply {
  let at = 0;
  const next = (): number => Number(reply[at++]);
  const isDone = next() === DONE;
  const serverTime = next();
  if (!isDone) return { serverTime, verdicts: undefined };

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
