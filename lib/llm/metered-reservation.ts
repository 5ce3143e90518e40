import type { OpenReservation, Reservation } from '../limiter/charge/reservation.js';
import type { Decision } from '../limiter/decision.js';
import type { LlmAmounts, Pricing } from './pricing.js';
import type { LlmUsage } from './usage.js';

/** What a meter uses of a reservation. */
export type MeteredReservation = Pick<
  OpenReservation,
  'signal' | 'isClosed' | 'abort' | 'resize' | 'close'
>;

/** Meters a test's own `Reservation` through its public methods, which cannot give back early. */
export class StandIn implements MeteredReservation {
  readonly signal: AbortSignal;
  readonly isClosed = false;
  private held: LlmAmounts | undefined;

  constructor(
    private readonly reservation: Reservation,
    private readonly pricing: Pricing,
    private readonly estimate: LlmUsage,
  ) {
    this.signal = reservation.signal ?? new AbortController().signal;
  }

  async resize(total: LlmAmounts): Promise<Decision> {
    const held = (this.held ??= await this.pricing.costOf([this.estimate]));
    const more = Object.entries(total).map(([unit, amount]): [string, number] => [
      unit,
      Math.max(0, amount - (held[unit] ?? 0)),
    ]);
    if (more.every(([, amount]) => amount === 0)) {
      return { ...this.reservation.decision, allowed: true };
    }
    const decision = await this.reservation.extend(Object.fromEntries(more));
    if (decision.allowed)
      for (const [unit, amount] of more) held[unit] = (held[unit] ?? 0) + amount;
    return decision;
  }

  async close(actual: Promise<LlmAmounts>): Promise<void> {
    await this.reservation.settle(await actual);
  }

  abort(): void {}
}
