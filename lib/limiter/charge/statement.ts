import { isByUnit, unitsOf } from '../../policy/cost.js';
import type { LimitCharge } from './limit-charge.js';
import type { ChargeState } from './owed.js';

/** What `charges$` has been told of one call. */
export class Statement {
  private told: Record<string, number> | undefined;

  /**
   * Gives what to tell now, by unit: the cost at first, and afterwards how it has changed.
   *
   * @param given The cost as the app gave it, which may have units that no limit counts.
   */
  update(
    limits: readonly LimitCharge[],
    given: unknown,
    state: ChargeState,
  ): Record<string, number> | undefined {
    const { told } = this;
    const totals = totalsOf(limits, state === 'void' || state === 'lapsed' ? undefined : given);
    if (!told && totals.size === 0) return undefined;
    this.told = Object.fromEntries(totals);
    if (!told) return { ...this.told };
    for (const unit in told) totals.set(unit, (totals.get(unit) ?? 0) - told[unit]);
    return [...totals.values()].some(Boolean) ? Object.fromEntries(totals) : undefined;
  }
}

/** It is empty for a call whose whole cost was given back. */
function totalsOf(limits: readonly LimitCharge[], given: unknown): Map<string, number> {
  const priced = limits.filter(({ rule }) => rule.takesCost);
  if (priced.length > 0 && priced.every(({ isVoid }) => isVoid)) return new Map();
  const counted = new Map<string, number>();
  for (const { rule, held, isCounted } of priced) {
    if (isCounted) counted.set(rule.unit, Math.max(counted.get(rule.unit) ?? 0, held));
  }
  // A dry run that would have refused has counted nothing, yet the call ran at the given cost.
  const asGiven = unitsOf(
    isByUnit(given) || priced.length === 0 ? given : { [priced[0].rule.unit]: given ?? 1 },
  );
  return new Map([...Object.entries(asGiven), ...counted]);
}
