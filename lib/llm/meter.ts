import { OpenReservation, type Reservation } from '../limiter/charge/reservation.js';
import type { Decision } from '../limiter/decision.js';
import { RateLimitException } from '../limiter/rate-limit.exception.js';
import type { Ending, Gauge } from '../limiter/streams/gauge.js';
import { logFault } from '../log.js';
import { type LlmAmounts, type Pricing, zeroed } from './pricing.js';
import { isErrorStatus } from './provider-error.js';
import { StreamUsage } from './stream-usage.js';
import { type LlmUsage, plainUsage } from './usage.js';

/** How long a stream waits for room before it is cut. */
const MAX_WAIT_MS = 5000;
/** The output that a stream reserves at a time once it has outgrown its estimate. */
const EXTENSION = 256;

/** What a meter needs to know of its request and of its `LlmCost`. */
export interface MeterTerms {
  estimate: LlmUsage;
  pricing: Pricing;
  reserveAhead: number | undefined;
  refundErrors: boolean;
  countOutput: (text: string) => number;
  warnOfNoUsage: (advice: string | undefined) => void;
}

/** Keeps a reservation in step with a reply or a stream, and settles it once. */
export class Meter implements Gauge {
  private readonly reservation: MeteredReservation;
  private readonly used: StreamUsage;
  private heldInput: number;
  private heldOutput: number;
  /** The output that an extension reserves beyond what has been made. */
  private step: number;
  private hasResized = false;
  private hasEnded = false;

  constructor(
    private readonly terms: MeterTerms,
    reservation: Reservation,
  ) {
    this.reservation =
      reservation instanceof OpenReservation
        ? reservation.track()
        : new StandIn(reservation, terms.pricing, terms.estimate);
    this.used = new StreamUsage(terms.countOutput);
    this.heldInput = terms.estimate.input;
    this.heldOutput = terms.estimate.output;
    this.step = terms.reserveAhead ?? EXTENSION;
  }

  get signal(): AbortSignal {
    return this.reservation.signal;
  }

  /** An item is passed on once it is paid for. */
  item(item: unknown): Promise<void> | undefined {
    const { used } = this;
    used.addItem(item);
    // What a finished call used beyond its reservation is an overrun, which no cut could prevent.
    if ((used.isFinal && !used.isInLoop) || used.calls.length === 0) return;
    const mustShrink = this.terms.reserveAhead !== undefined && !this.hasResized;
    const fits =
      used.output <= this.heldOutput &&
      this.inputSoFar() + used.output <= this.heldInput + this.heldOutput;
    return (fits && !mustShrink) || this.reservation.isClosed ? undefined : this.makeRoom();
  }

  /** Settles at a reply's usage. */
  reply(reply: unknown): Promise<void> {
    this.used.addReply(reply);
    return this.end({ how: 'complete' });
  }

  /** Settles, and stops the provider if it has not stopped by itself. It never rejects. */
  end(ending: Ending): Promise<void> {
    this.hasEnded = true;
    const settling = this.settle(ending).catch((error) => logFault('Settling an LLM call', error));
    if (ending.how === 'left' || ending.how === 'cut') this.reservation.abort(ending.error);
    return settling;
  }

  /** Brings the reservation to what has been made and a step more. Rejects if the stream must be cut. */
  private async makeRoom(): Promise<void> {
    const { estimate, pricing } = this.terms;
    const deadline = performance.now() + MAX_WAIT_MS;
    const input = this.inputSoFar();
    const made = this.used.output;
    for (;;) {
      const isWithinMaximum = made <= estimate.output && this.used.calls.length === 1;
      const output = Math.min(made + this.step, isWithinMaximum ? estimate.output : Infinity);
      const cost = await pricing.costOf([plainUsage(estimate.model, input, output)]);
      if (this.hasEnded || this.reservation.isClosed) return;
      const waitMs = Math.max(0, Math.ceil(deadline - performance.now()));
      const decision = await this.reservation.resize(cost, waitMs);
      if (decision.allowed) {
        [this.heldInput, this.heldOutput, this.hasResized] = [input, output, true];
        return;
      }
      if (output === made) throw new RateLimitException(decision);
      // The last of a budget is less than a step, and may be all that the stream needs.
      this.step = 0;
    }
  }

  /** The first call's input is taken at its estimate, so that only later calls can outgrow it. */
  private inputSoFar(): number {
    const { used } = this;
    const { input } = this.terms.estimate;
    return used.calls.length === 1 ? input : used.input + (used.lacksInput ? input : 0);
  }

  private async settle({ how, error, isReading, unread = [] }: Ending): Promise<void> {
    const { used, reservation, terms } = this;
    const { estimate, pricing } = terms;
    if (reservation.isClosed) return;
    try {
      for (const item of unread) used.addItem(item);
    } catch {
      // The fault that cut the stream may come again, and has been reported once.
    }
    if (how === 'failed') used.fail(error);
    // An SDK ends its stream quietly when it is aborted, too.
    const isComplete = how === 'complete' && !used.failure;
    const runsAhead = used.reader?.runsAhead;
    const isBusy = how === 'left' ? isReading || runsAhead : !isComplete && how !== 'cut';
    const hasBegun = used.input + used.output > 0;
    if (terms.refundErrors && !hasBegun && isErrorStatus(used.failure?.error))
      return reservation.close(pricing.costOf([estimate]).then(zeroed), 'exact');

    if (isComplete) for (const call of used.calls) call.complete();
    // A loop that breaks off after asking for a tool may have sent its next request already.
    const last = used.calls.at(-1);
    if (!last || (isBusy && last.hasStopped && last.asksForTools && (last.isFinal || runsAhead))) {
      used.endCall();
      used.enter();
    }
    const estimated = !used.isExact;
    if (estimated && isComplete) terms.warnOfNoUsage(used.reader?.advice);

    const paysAsItGoes = terms.reserveAhead !== undefined && this.hasResized && used.isLegible;
    const paysAsCounted = (how === 'cut' && error instanceof RateLimitException) || paysAsItGoes;
    const cost = pricing.costOf(used.usages(estimate, paysAsCounted ? 0 : estimate.output));
    // With no figure from the provider, a reservation that was made larger than the estimate stands.
    const mayRefund = used.input > 0 || this.hasResized;
    return reservation.close(cost, estimated ? (mayRefund ? 'estimated' : 'partial') : 'exact');
  }
}

/** What a meter uses of a reservation. */
type MeteredReservation = Pick<
  OpenReservation,
  'signal' | 'isClosed' | 'abort' | 'resize' | 'close'
>;

/** Meters a test's own `Reservation` through its public methods, which cannot give back early. */
class StandIn implements MeteredReservation {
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
