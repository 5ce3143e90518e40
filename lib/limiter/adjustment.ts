import { types } from 'node:util';
import { invalid } from '../core/bounds.js';
import { digest } from '../core/digest.js';
import { idOfUser, keyText } from '../policy/caller-key.js';
import { amountFor, amountOf, checkCostForm, isByUnit, unitsOf } from '../policy/cost.js';
import { readLimit } from '../policy/read-limit.js';
import { claimFor, type RuleClaim } from '../policy/rule.js';
import { GLOBAL_KEY } from '../stores/claim.js';
import type { Engine } from './engine.js';
import type { CallOrigin } from './telemetry/events.js';
import type { Selection } from './selection.js';

/** Counts nothing. Where no limit takes a cost, a claim on it still has the store remember the id. */
const ID_KEEPER = readLimit(
  { limit: 0, window: '1ms' },
  {
    id: 'id keeper',
    place: '',
    label: '',
    defaultUnit: 'tokens',
    dryRun: false,
    onStoreError: 'deny',
    quotaObstacle: undefined,
  },
);

function idKeeperFor(key: string): RuleClaim {
  const claim = claimFor(ID_KEEPER, { amount: 0, burst: undefined, period: undefined }, key);
  claim.cost = 0;
  return claim;
}

/** A correction by hand, `recordUsage` or `refund`, with its options checked. */
export class Adjustment {
  private readonly cost: unknown;
  private readonly id: string | undefined;
  private readonly chargedAt: number | undefined;

  constructor(
    private readonly operation: 'record' | 'credit',
    { cost, id, chargedAt }: Record<string, unknown>,
  ) {
    checkCostForm(cost, 'cost');
    this.cost = cost;
    const text = keyText(id);
    // An id that came out empty would turn each retry into a second correction.
    if (id !== undefined && typeof text !== 'string')
      throw invalid('id', 'a string or a number', id);
    this.id = text ?? undefined;
    if (chargedAt !== undefined && !(types.isDate(chargedAt) && chargedAt.getTime() >= 0)) {
      throw invalid('chargedAt', 'a valid Date', chargedAt);
    }
    this.chargedAt = chargedAt?.getTime();
  }

  /** Returns false if its id had been used. */
  async apply(
    engine: Engine,
    { claims: selected, keys }: Selection,
    origin: CallOrigin,
  ): Promise<boolean> {
    const { operation, chargedAt } = this;
    const priced = this.price(selected);
    const owners =
      keys.length > 0 ? keys : [origin.key ?? idOfUser(origin.request?.user) ?? GLOBAL_KEY];
    const isOnlyId = priced.length === 0 && this.id !== undefined;
    const claims = isOnlyId ? [idKeeperFor(owners[0])] : priced;
    const id =
      this.id && digest(JSON.stringify([operation, origin.policies.toSorted(), owners, this.id]));
    for (const claim of claims) claim.adjustment = { id, chargedAt };

    await engine.run(operation, claims);
    if (claims.length > 0 && claims.every(({ isRepeat }) => isRepeat)) return false;
    if (engine.reporter.wantsCharges) this.announce(engine, priced, origin);
    if (operation === 'record')
      for (const claim of claims) await engine.alerts.check(claim, origin);
    return true;
  }

  /** The claims that the cost has an amount for, with that amount. */
  private price(claims: readonly RuleClaim[]): RuleClaim[] {
    const { cost } = this;
    const priced = claims.filter(({ rule }) =>
      isByUnit(cost) ? !rule.holdsSlots && Object.hasOwn(cost, rule.unit) : rule.takesCost,
    );
    for (const claim of priced) {
      claim.cost = isByUnit(cost)
        ? amountFor(claim, cost[claim.rule.unit], 'cost')
        : amountOf(cost, claim, priced, 'cost');
    }
    return priced;
  }

  private announce({ reporter }: Engine, priced: readonly RuleClaim[], origin: CallOrigin): void {
    const sign = this.operation === 'credit' ? -1 : 1;
    const amounts = [
      ...Object.entries(unitsOf(this.cost)),
      ...priced.map(({ rule, cost }) => [rule.unit, cost] as const),
    ];
    if (amounts.length === 0) return;
    reporter.charged(
      Object.fromEntries(amounts.map(([unit, amount]) => [unit, sign * amount + 0])),
      false,
      origin,
    );
  }
}
