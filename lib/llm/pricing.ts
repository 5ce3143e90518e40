import { show } from '../core/bounds.js';
import { unquote } from '../core/loose-input.js';
import { isByUnit } from '../policy/cost.js';
import type { Amount } from '../policy/limit.js';
import { BadInputException, type RateLimitRequest } from '../policy/request.js';
import { addUsage, type LlmUsage } from './usage.js';

/** An amount for each unit, as in `{ microdollars: 1250 }`. Null or undefined means no price. */
export type LlmPrice = Readonly<Record<string, Amount>> | null | undefined;

export type PriceFunction = (
  usage: LlmUsage,
  request?: RateLimitRequest,
) => LlmPrice | PromiseLike<LlmPrice>;

/** The cost of LLM calls: `tokens`, `input`, `output`, and each unit that `price` gives. */
export type LlmAmounts = Record<string, number>;

/** Turns the usage of one request's calls into a cost. */
export class Pricing {
  constructor(
    private readonly price: PriceFunction | undefined,
    /** The request's model, whose price stands in for any other that has none. */
    private readonly model: string | undefined,
    private readonly request: RateLimitRequest | undefined,
  ) {}

  /** Adds the usages up, each model's at its own price. */
  async costOf(usages: readonly LlmUsage[]): Promise<LlmAmounts> {
    const byModel = new Map<string | undefined, LlmUsage>();
    for (const usage of usages) {
      const model = usage.model ?? this.model;
      byModel.set(model, { ...addUsage(byModel.get(model), usage), model });
    }
    const total: LlmAmounts = {};
    for (const usage of byModel.values()) {
      const { input, output } = usage;
      const cost = { tokens: input + output, input, output, ...(await this.priceOf(usage)) };
      for (const [unit, amount] of Object.entries(cost)) total[unit] = (total[unit] ?? 0) + amount;
    }
    return total;
  }

  private async priceOf(usage: LlmUsage): Promise<LlmAmounts> {
    const { model } = this;
    // A table of prices may throw on a name that it lacks, such as a dated one.
    const own = usage.model !== model && (await this.ask(usage).catch(() => undefined));
    const amounts = own || (await this.ask({ ...usage, model }));
    if (amounts) return amounts;
    throw new BadInputException(
      model === undefined
        ? 'The request names no model, so it has no price'
        : `There is no price for the model ${show(model)}`,
    );
  }

  /** Returns undefined if there is no price. */
  private async ask(usage: LlmUsage): Promise<LlmAmounts | undefined> {
    if (!this.price) return {};
    const price: unknown = await this.price(usage, this.request);
    if (price === undefined || price === null) return undefined;
    if (!isByUnit(price) || Object.keys(price).length === 0) {
      throw new Error(
        `LlmCost: price must give an amount for each unit, as in { microdollars: 1250 }, not ${show(price)}`,
      );
    }
    const amounts: LlmAmounts = {};
    for (const [unit, value] of Object.entries(price)) {
      const amount = unquote(value);
      // Arithmetic on a rate that a table lacks gives NaN.
      if (typeof amount !== 'number' || Number.isNaN(amount)) return undefined;
      if (amount < 0 || amount === Infinity) {
        throw new Error(`LlmCost: price gave ${amount} in the unit ${show(unit)}`);
      }
      amounts[unit] = amount;
    }
    return amounts;
  }
}

/** Nothing, in each unit of a cost. */
export function zeroed(cost: LlmAmounts): LlmAmounts {
  return Object.fromEntries(Object.keys(cost).map((unit) => [unit, 0]));
}
