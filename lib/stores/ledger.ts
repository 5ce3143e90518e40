import type { Receipt, Tally } from '../core/algorithms/tally.js';
import { type Claim, type Operation, SLOT_WAIT_MS, type Verdict } from './store.js';

/** One key, open for the length of an operation. */
export interface Account {
  readonly tally: Tally;
  /** How far the key's own time is ahead of the store's clock, after that clock stepped back. */
  readonly skewMs?: number;
  save(): void;
}

export interface Accounts {
  open(claim: Claim): Account;
}

/** Overruns stop adding up here, far above any limit, so that every sum stays exact. */
const MAX_USED = 4 * 10 ** 15;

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
  if (operation === 'charge') return charge(accounts, claims, now);
  return stepThrough(STEPS[operation], accounts, claims, now);
}

function stepThrough(
  step: Step,
  accounts: Accounts,
  claims: readonly Claim[],
  now: number,
): Verdict[] {
  return claims.map((claim) => {
    const account = accounts.open(claim);
    return step(account, claim, now + (account.skewMs ?? 0));
  });
}

/** No two of the claims are on the same budget. */
function charge(accounts: Accounts, claims: readonly Claim[], storeTime: number): Verdict[] {
  const count = claims.length;
  const opened = new Array<Account>(count);
  const verdicts = new Array<Verdict>(count);
  let allFit = true;
  let enforcedFit = true;
  for (let index = 0; index < count; index++) {
    const claim = claims[index];
    const account = (opened[index] = accounts.open(claim));
    const wait = waitOf(account.tally, claim, storeTime + (account.skewMs ?? 0));
    verdicts[index] = newVerdict(wait);
    allFit &&= wait === 0;
    enforcedFit &&= wait === 0 || claim.dryRun;
  }
  for (let index = 0; index < count; index++) {
    const claim = claims[index];
    const account = opened[index];
    const verdict = verdicts[index];
    const now = storeTime + (account.skewMs ?? 0);
    if (verdict.retryAfterMs === 0) {
      if (claim.dryRun ? allFit : enforcedFit) spend(account, claim, claim.cost, now, verdict);
    } else if (claim.blockMs > 0 && startsBlock(account.tally, claim, now)) {
      verdict.retryAfterMs = lock(account, now, Math.max(claim.blockMs, verdict.retryAfterMs));
    }
    report(account.tally, claim, now, verdict);
  }
  return verdicts;
}

type Step = (account: Account, claim: Claim, now: number) => Verdict;

const STEPS: Record<Exclude<Operation, 'charge'>, Step> = {
  peek({ tally }, claim, now) {
    return report(tally, claim, now, newVerdict(waitOf(tally, claim, now)));
  },

  overrun(account, claim, now) {
    const verdict = newVerdict(0);
    spend(account, claim, Math.min(claim.cost, MAX_USED - account.tally.usedAt(now)), now, verdict);
    return report(account.tally, claim, now, verdict);
  },

  refund(account, claim, now) {
    const verdict = newVerdict(0);
    if (isLive(account.tally, claim.receipt)) {
      account.tally.pending = Math.max(account.tally.pending - claim.pending, 0);
      verdict.amount = account.tally.refund(now, claim.receipt, claim.cost);
      account.save();
    }
    return report(account.tally, claim, now, verdict);
  },

  renew(account, claim, now) {
    const verdict = newVerdict(0);
    if (isLive(account.tally, claim.receipt)) {
      const amount = account.tally.refund(now, claim.receipt, claim.cost);
      if (amount > 0) spend(account, claim, amount, now, verdict);
      else account.save();
    }
    return report(account.tally, claim, now, verdict);
  },

  reset(account, claim, now) {
    account.tally.reset();
    account.save();
    return report(account.tally, claim, now, newVerdict(0));
  },

  block(account, claim, now) {
    lock(account, now, claim.blockMs);
    return report(account.tally, claim, now, newVerdict(0));
  },
};

function newVerdict(retryAfterMs: number): Verdict {
  return { retryAfterMs, remaining: 0, resetMs: 0, amount: 0, receipt: undefined, degraded: false };
}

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

/** Fills in what the key has left. */
function report(tally: Tally, { budget, limit }: Claim, now: number, verdict: Verdict): Verdict {
  const used = tally.usedAt(now);
  const blockedFor = Math.max(tally.blockedUntil - now, 0);
  const inUseFor = used === 0 ? 0 : budget.holdsSlots ? SLOT_WAIT_MS : tally.fallsTo(0) - now;
  verdict.remaining = blockedFor > 0 ? 0 : Math.max(limit - used, 0);
  verdict.resetMs = Math.max(inUseFor, blockedFor);
  return verdict;
}
