import { Quota } from '../core/algorithms/quota.js';
import type { Receipt, Tally } from '../core/algorithms/tally.js';
import { type Account, type Accounts, MAX_USED } from './account.js';
import { type Claim, SLOT_WAIT_MS } from './claim.js';
import { QuotaAccount } from './holds/quota-account.js';
import type { QuotaClaim } from './holds/quota-claim.js';
import { alertNumberOf, isMarker } from './markers.js';
import type { Operation } from './operation.js';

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
  if (claims.length === 1) apply(operation, open(accounts, claims[0], now), claims[0], now);
  else if (operation === 'charge') chargeTogether(accounts, claims, now);
  else applyEach(accounts, operation, claims, now);
}

function open(accounts: Accounts, claim: Claim, now: number): Account {
  return claim.calendar
    ? new QuotaAccount(accounts, claim as QuotaClaim, now)
    : accounts.open(claim);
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
    const account = open(accounts, claim, now);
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
    const account = (opened[index] = open(accounts, claims[index], now));
    if (waitOf(account, claims[index], now + account.skewMs) === 0) continue;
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
  if (claim.calendar) return applyToQuota(step, account as QuotaAccount, claim as QuotaClaim, now);
  const { tally } = account;
  if (step !== 'charge') STEPS[step](account, claim, now);
  else if (tally.blockedUntil <= now && tally.fits(now, claim.limit, claim.cost))
    spend(account, claim, claim.cost, now);
  else refuse(account, claim, now);

  const used = (claim.used = tally.usedAt(now));
  claim.inUseMs = used === 0 ? 0 : claim.budget.holdsSlots ? SLOT_WAIT_MS : tally.fallsTo(0) - now;
  claim.blockedMs = Math.max(tally.blockedUntil - now, 0);
}

function applyToQuota(step: StepName, account: QuotaAccount, claim: QuotaClaim, now: number): void {
  claim.time = account.time;
  claim.period = claim.calendar.periodAt(account.time);
  if (step !== 'charge') STEPS[step](account, claim, now);
  else if (waitOf(account, claim, now) === 0) chargeAnyway(account, claim, now);
  else refuse(account, claim, now);
  account.report();
  claim.blockedMs = Math.max(account.tally.blockedUntil - now, 0);
}

function refuse(account: Account, claim: Claim, now: number): void {
  const wait = waitOf(account, claim, now);
  claim.retryAfterMs = wait;
  if (claim.blockMs === 0 || !startsBlock(account.tally, claim, now)) return;
  // A block lasts for the wait too, but not past a quota's present period, and never for ever.
  const lockedWait = Math.min(wait, (claim.period?.end ?? Infinity) + account.skewMs - now);
  lock(account, now, Math.max(claim.blockMs, lockedWait < Infinity ? lockedWait : 0));
  claim.retryAfterMs = Math.max(claim.blockMs, wait);
}

function chargeAnyway(account: Account, claim: Claim, now: number): void {
  if (account instanceof QuotaAccount && claim.spending === 'refundable') account.hold();
  else spend(account, claim, claim.cost, now);
}

function settle(account: Account, claim: Claim, now: number): void {
  if (claim.corrects) return refund(account, claim, now);
  if (account instanceof QuotaAccount && (!account.release() || account.isTooLate)) return;
  if (claim.cost < 0) credit(account, claim, now);
  else chargeAnyway(account, claim, now);
}

function refund(account: Account, claim: Claim, now: number): void {
  const { tally } = account;
  if (!isLive(tally, claim.corrects)) return;
  tally.pending = Math.max(tally.pending - claim.pending, 0);
  claim.amount = tally.refund(now, claim.corrects, claim.cost);
  account.save();
}

function credit(account: Account, claim: Claim, now: number): void {
  const { tally, skewMs } = account;
  const chargedAt = claim.adjustment?.chargedAt ?? Infinity;
  const windows = claim.limit > claim.rate ? claim.limit / Math.max(claim.rate, 1) : 1;
  if (tally.usedAt(now) === 0 || tally.hasMovedPast(chargedAt + skewMs, now, windows)) return;
  claim.amount = tally.credit(now, Math.abs(claim.cost));
  account.save();
}

type StepName = Operation | 'refuse';
type Step = (account: Account, claim: Claim, now: number) => void;

const STEPS: Record<Exclude<StepName, 'charge'>, Step> = {
  refuse,

  peek(account, claim, now) {
    claim.retryAfterMs = waitOf(account, claim, now);
  },

  read() {},

  settle,

  record: settle,

  credit,

  alert(account, claim, now) {
    const { tally } = account;
    if (!(tally instanceof Quota) || tally.usedAt(now) < Math.max(claim.cost, 1)) return;
    if (!tally.takeAlert(alertNumberOf(claim))) return claim.markRepeat();
    tally.advance(now);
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
    // The holds stay. Writing their book replaces one that is unreadable.
    if (account instanceof QuotaAccount) account.book.prune(account.time);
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

function waitOf(account: Account, { budget, calendar, limit, cost }: Claim, now: number): number {
  const { tally } = account;
  const wait = calendar ? (account as QuotaAccount).waitFor() : tally.waitFor(now, limit, cost);
  const isHint = budget.holdsSlots && wait > 0 && wait < Infinity;
  return Math.max(isHint ? SLOT_WAIT_MS : wait, tally.blockedUntil - now);
}

/** What may yet be given back is no reason for a block, nor is a call that never fits. */
function startsBlock(tally: Tally, { limit, cost, isRepeat }: Claim, now: number): boolean {
  const certain = tally.usedAt(now) - tally.pending;
  return tally.blockedUntil <= now && cost <= limit && !isRepeat && certain + cost > limit;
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
