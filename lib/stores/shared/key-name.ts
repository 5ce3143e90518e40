import { digest } from '../../core/digest.js';
import { remembering } from '../../core/remembering.js';
import type { Budget, Claim } from '../store.js';

const budgetHashes = new WeakMap<Budget, string>();

const hashOfKey = remembering((key) => digest(key).slice(0, 22));

/**
 * Names a key on a shared store: 132 bits of the hash of the caller's key, then 66 of the
 * budget's. The caller comes first so that all of one caller's limits share a Cluster slot.
 * Part of the stored formats.
 */
export function nameOf({ budget, key }: Claim): string {
  let budgetHash = budgetHashes.get(budget);
  if (budgetHash === undefined) {
    budgetHashes.set(budget, (budgetHash = digest(budget.id).slice(0, 11)));
  }
  return `${hashOfKey(key)}:${budgetHash}`;
}
