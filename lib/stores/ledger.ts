import { Quota } from '../core/algorithms/quota.js';
import type { Receipt, Tally } from '../core/algorithms/tally.js';
import { type Claim, SLOT_WAIT_MS } from './claim.js';
import { alertNumberOf, isMarker } from './markers.js';
import type { Operation } from './store.js';

/** One key, open for the length of an operation. */
export interface Account {
  readonly tally: Tally;
  /** How far the key's own time is ahead of the store's clock, after that clock stepped back. */
  readonly skewMs: number;
  save(): void;
}

export interface Accounts {
  /** Closes any other key of the same budget. */
  open(claim: Claim): Account;
}

/** A smaller step back of the server's clock only holds a key's time still until it has passed. */
export const STEP_TOLERANCE_MS = 1000;

/** Charges stop adding up here, far above any finite limit, so that every sum stays exact. */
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
): void {
  if (claims.length === 1) apply(operation, open(accounts, claims[0]), claims[0], now);
  else if (operation === 'charge') chargeTogether(accounts, claims, now);
  else applyEach(accounts, operation, claims, now);
}

function open(accounts: Accounts, claim: Claim): Account {
  const account = accounts.open(claim);
  if (claim.calendar) (account.tally as Quota).follow(claim.calendar, account.skewMs);
  return account;
}

/** An adjustment's marker is charged like any limit of 1. If it is refused, the claims after it are repeats. */
function applyEach(
  accounts: Accounts,
  step: StepName,
  claims: readonly Claim[],
  now: number,
): void {
  let isRepeat = false;
  for (const claim of claims) {
    const account = open(accounts, claim);
    if (isMarker(claim)) {
      apply('charge', account, claim, now);
      isRepeat = claim.retryAfterMs > 0;
    } else {
      apply(isRepeat ? 'read' : step, account, claim, now);
      if (isRepeat) claim.markRepeat();
    }
  }
}

function chargeTogether(accounts: Accounts, claims: readonly Claim[], now: number): void {
  // No two claims of a charge are on the same budget, so their keys can all be open at once.
  const opened = new Array<Account>(claims.length);
  let allFit = true;
  let enforcedFit = true;
  for (let index = 0; index < claims.length; index++) {
    const account = (opened[index] = open(accounts, claims[index]));
    if (waitOf(account.tally, claims[index], now + account.skewMs) === 0) continue;
    allFit = false;
    enforcedFit &&= claims[index].rule.dryRun;
  }
  for (let index = 0; index < claims.length; index++) {
    const claim = claims[index];
    const isHeldBack = !(claim.rule.dryRun ? allFit : enforcedFit);
    apply(isHeldBack ? 'refuse' : 'charge', opened[index], claim, now);
  }
}

/** Takes one claim through one step, and reports how its key stands. */
function apply(step: StepName, account: Account, claim: Claim, storeTime: number): void {
  const now = storeTime + account.skewMs;
  claim.clearAnswer();
  if (claim.calendar) claim.period = claim.calendar.periodAt(storeTime);
  const { tally } = account;
  if (step !== 'charge') STEPS[step](account, claim, now);
  else if (tally.blockedUntil <= now && tally.fits(now, claim.limit, claim.cost))
    spend(account, claim, claim.cost, now);
  else refuse(account, claim, now);

  const used = (claim.used = tally.usedAt(now));
  claim.inUseMs = used === 0 ? 0 : claim.budget.holdsSlots ? SLOT_WAIT_MS : tally.fallsTo(0) - now;
  claim.blockedMs = Math.max(tally.blockedUntil - now, 0);
}

function refuse(account: Account, claim: Claim, now: number): void {
  const wait = waitOf(account.tally, claim, now);
  claim.retryAfterMs = wait;
  if (claim.blockMs === 0 || !startsBlock(account.tally, claim, now)) return;
  // A block lasts for the wait too, but not past a quota's present period, and never for ever.
  const lockedWait = Math.min(wait, (claim.period?.end ?? Infinity) + account.skewMs - now);
  lock(account, now, Math.max(claim.blockMs, lockedWait < Infinity ? lockedWait : 0));
  claim.retryAfterMs = Math.max(claim.blockMs, wait);
}

function overrun(account: Account, claim: Claim, now: number): void {
  spend(account, claim, claim.cost, now);
}

type StepName = Operation | 'refuse';
type Step = (account: Account, claim: Claim, now: number) => void;

const STEPS: Record<Exclude<StepName, 'charge'>, Step> = {
  refuse,

  peek({ tally }, claim, now) {
    claim.retryAfterMs = waitOf(tally, claim, now);
  },

  read() {},

  overrun,

  record: overrun,

  credit(account, claim, now) {
    const { tally, skewMs } = account;
    const chargedAt = claim.adjustment?.chargedAt ?? Infinity;
    const windows = claim.limit > claim.rate ? claim.limit / Math.max(claim.rate, 1) : 1;
    if (tally.usedAt(now) === 0 || tally.hasMovedPast(chargedAt + skewMs, now, windows)) return;
    claim.amount = tally.credit(now, claim.cost);
    account.save();
  },

  alert(account, claim, now) {
    const { tally } = account;
    if (!(tally instanceof Quota) || tally.usedAt(now) < Math.max(claim.cost, 1)) return;
    if (!tally.takeAlert(alertNumberOf(claim))) return claim.markRepeat();
    tally.advance(now);
    account.save();
  },

  refund(account, claim, now) {
    const { tally } = account;
    if (!isLive(tally, claim.corrects)) return;
    tally.pending = Math.max(tally.pending - claim.pending, 0);
    claim.amount = tally.refund(now, claim.corrects, claim.cost);
    account.save();
  },

  renew(account, claim, now) {
    if (!isLive(account.tally, claim.corrects)) return;
    const amount = account.tally.refund(now, claim.corrects, claim.cost);
    if (amount > 0) spend(account, claim, amount, now);
    else account.save();
  },

  reset(account) {
    account.tally.reset();
    account.save();
  },

  block(account, claim, now) {
    lock(account, now, claim.blockMs);
  },

  unblock(account, _claim, now) {
    const { tally } = account;
    if (tally.blockedUntil <= now) return;
    tally.advance(now);
    tally.blockedUntil = 0;
    account.save();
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

function lock(account: Account, now: number, durationMs: number): void {
  const { tally } = account;
  tally.advance(now);
  tally.blockedUntil = Math.max(tally.blockedUntil, now + durationMs);
  account.save();
}

function spend(account: Account, claim: Claim, wanted: number, now: number): void {
  const { tally } = account;
  const cost =
    tally.used + wanted <= MAX_USED ? wanted : Math.min(wanted, MAX_USED - tally.usedAt(now));
  if (cost === 0 || claim.spending === 'nothing') return;
  tally.charge(now, claim.rate, cost);
  claim.amount = cost;
  if (claim.spending === 'refundable') {
    tally.pending = Math.min(tally.pending + claim.pending, tally.used);
    claim.receipt = tally.issue(cost);
  }
  account.save();
}
