import { tokensOf, type TracedRequest } from './trace.js';

// These judge what was admitted by its true cost and time of arrival, without the library's help.

export function totalTokens(admitted: TracedRequest[]): number {
  return admitted.reduce((total, request) => total + tokensOf(request), 0);
}

/** The most tokens in any `(t - windowMs, t]`. */
export function worstWindow(admitted: TracedRequest[], windowMs: number): number {
  let worst = 0;
  let inWindow = 0;
  let oldest = 0;
  for (const request of admitted) {
    inWindow += tokensOf(request);
    while (admitted[oldest].time <= request.time - windowMs)
      inWindow -= tokensOf(admitted[oldest++]);
    worst = Math.max(worst, inWindow);
  }
  return worst;
}

/** How many tokens below empty these requests would take a bucket that started full. */
export function worstOverdraft(
  admitted: TracedRequest[],
  budget: number,
  windowMs: number,
): number {
  // Counted in parts of which `windowMs` make a token, so that a millisecond's refill is whole.
  const parts = BigInt(windowMs);
  const full = BigInt(budget) * parts;
  let level = full;
  let lowest = 0n;
  let previous = admitted[0]?.time;
  for (const request of admitted) {
    level += BigInt(request.time - previous) * BigInt(budget);
    level = (level < full ? level : full) - BigInt(tokensOf(request)) * parts;
    if (level < lowest) lowest = level;
    previous = request.time;
  }
  return Number((parts - 1n - lowest) / parts);
}
