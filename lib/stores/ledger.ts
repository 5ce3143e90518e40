import type { Receipt, Tally } from '../core/algorithms/tally.js';
import { type Claim, type Operation, SLOT_WAIT_MS, type Verdict } from './store.js';

/** One key, open for the length of an operation. */
export interface Account {
  readonly tally: Tally;
  /** How far the key's own time is ahead of the store's clock, after that clock stepped back. */
  readonly skewMs: number;
  save(): void;
}

export interface Accounts {
  open(claim: Claim): Account;
}

/** Overruns stop adding up here, far above any limit, so that every sum stays exact. */
export const MAX_USED = 4 * 10 ** 15;

/**
 * Carries out one operation on tallies, wherever they are kept. The Redis script is the one other
 * statement of these rules, and a change here needs the same change there.
 */
export function perform(
  accounts: Accounts,
  operation: Operation,
  claims: readonly Claim[],
  now: number,
): Verdict[] {
  // One claim has no others to agree with, and is by far the most common operation.
  if (claims.length === 1) return [take(operation, accounts.open(claims[0]), claims[0], now)];
  return performEach(accounts, operation, claims, now);
}

function performEach(
  accounts: Accounts,
  operation: Operation,
  claims: readonly Claim[],
  now: number,
): Verdict[] {
  const verdicts = new Array<Verdict>(claims.length);
  if (operation !== 'charge') {
    for (let index = 0; index < claims.length; index++) {
      verdicts[index] = take(operation, accounts.open(claims[index]), claims[index], now);
    }
    return verdicts;
  }

  // No two claims of a charge are on the same budget, so their keys can all be open at once.
  const opened = new Array<Account>(claims.length);
  let allFit = true;
  let enforcedFit = true;
  for (let index = 0; index < claims.length; index++) {
    const account = (opened[index] = accounts.open(claims[index]));
    if (waitOf(account.tally, claims[index], now + account.skewMs) === 0) continue;
    allFit = false;
    enforcedFit &&= claims[index].dryRun;
  }
  for (let index = 0; index < claims.length; index++) {
    const claim = claims[index];
    const isHeldBack = !(claim.dryRun ? allFit : enforcedFit);
    const taken: Claim = isHeldBack ? { ...claim, take: 'nothing' } : claim;
    verdicts[index] = take(operation, opened[index], taken, now);
  }
  return verdicts;
}

/** Takes one claim through one operation, and reports what its key has left. */
export function take(
  operation: Operation,
  account: Account,
  claim: Claim,
  storeTime: number,
): Verdict {
  const now = storeTime + account.skewMs;
  const verdict: Verdict = {
    retryAfterMs: 0,
    remaining: 0,
    resetMs: 0,
    amount: 0,
    receipt: undefined,
    degraded: false,
  };
  if (operation === 'charge') charge(account, claim, now, verdict);
  else STEPS[operation](account, claim, now, verdict);

  const { tally } = account;
  const used = tally.usedAt(now);
  const blockedFor = Math.max(tally.blockedUntil - now, 0);
  const inUseFor = used === 0 ? 0 : claim.budget.holdsSlots ? SLOT_WAIT_MS : tally.fallsTo(0) - now;
  verdict.remaining = blockedFor > 0 ? 0 : Math.max(claim.limit - used, 0);
  verdict.resetMs = Math.max(inUseFor, blockedFor);
  return verdict;
}

function charge(account: Account, claim: Claim, now: number, verdict: Verdict): void {
  const wait = waitOf(account.tally, claim, now);
  if (wait === 0) return spend(account, claim, claim.cost, now, verdict);
  const isLocked = claim.blockMs > 0 && startsBlock(account.tally, claim, now);
  verdict.retryAfterMs = isLocked ? lock(account, now, Math.max(claim.blockMs, wait)) : wait;
}

type Step = (account: Account, claim: Claim, now: number, verdict: Verdict) => void;

const STEPS: Record<Exclude<Operation, 'charge'>, Step> = {
  peek({ tally }, claim, now, verdict) {
    verdict.retryAfterMs = waitOf(tally, claim, now);
  },

  overrun(account, claim, now, verdict) {
    spend(account, claim, Math.min(claim.cost, MAX_USED - account.tally.usedAt(now)), now, verdict);
  },

  refund(account, claim, now, verdict) {
    const { tally } = account;
    if (!isLive(tally, claim.receipt)) return;
    tally.pending = Math.max(tally.pending - claim.pending, 0);
    verdict.amount = tally.refund(now, claim.receipt, claim.cost);
    account.save();
  },

  renew(account, claim, now, verdict) {
    if (!isLive(account.tally, claim.receipt)) return;
    const amount = account.tally.refund(now, claim.receipt, claim.cost);
    if (amount > 0) spend(account, claim, amount, now, verdict);
    else account.save();
  },

  reset(account) {
    account.tally.reset();
    account.save();
  },

  block(account, claim, now) {
    lock(account, now, claim.blockMs);
  },
};

function isLive(tally: Tally, receipt: Receipt | undefined): receipt is Receipt {
  return receipt?.epoch === tally.epoch;
}

function waitOf(tally: Tally, { budget, limit, cost }: Claim, now: number): number {
  const wait = tally.waitFor(now, limit, cost);
  const isHint = budget.holdsSlots && wait > 0 && wait < Infinity;
  return Math.max(isHint ? SLOT_WAIT_MS : wait, tally.blockedUntil - now);
}

/** Charges that may yet be refunded are no reason for a block, nor is a cost that never fits. */
function startsBlock(tally: Tally, { limit, cost }: Claim, now: number): boolean {
  const certain = tally.usedAt(now) - tally.pending;
  return tally.blockedUntil <= now && cost <= limit && certain + cost > limit;
}

/** Returns how long the key is now locked out. */
function lock(account: Account, now: number, durationMs: number): number {
  const { tally } = account;
  tally.advance(now);
  tally.blockedUntil = Math.max(tally.blockedUntil, now + durationMs);
  account.save();
  return tally.blockedUntil - now;
}

function spend(account: Account, claim: Claim, cost: number, now: number, verdict: Verdict): void {
  if (cost === 0 || claim.take === 'nothing') return;
  const { tally } = account;
  tally.charge(now, claim.limit, cost);
  verdict.amount = cost;
  if (claim.take === 'refundable') {
    tally.pending = Math.min(tally.pending + claim.pending, tally.used);
    verdict.receipt = tally.issue(cost);
  }
  account.save();
}
