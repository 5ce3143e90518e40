import type { Claim } from '../claim.js';

/** When a charge leaves its window. A bucket has none, and refills instead. */
export function endOfCharge({ budget }: Claim, time: number): number {
  const { algorithm, windowMs } = budget;
  if (algorithm === 'fixed-window') return (Math.floor(time / windowMs) + 1) * windowMs;
  return algorithm === 'token-bucket' ? Infinity : time + windowMs;
}

/** How much of an amount that was charged at `time` still counts. For a bucket it has a fraction. */
export function leftOfCharge(claim: Claim, amount: number, time: number, now: number): number {
  const { algorithm, windowMs } = claim.budget;
  if (algorithm !== 'token-bucket') return now < endOfCharge(claim, time) ? amount : 0;
  return Math.max(amount - (Math.max(now - time, 0) * claim.rate) / windowMs, 0);
}
