import { isObservable, map, type Observable } from 'rxjs';
import { inBackground } from '../../core/background.js';
import { adopt, type Pending } from '../../core/maybe-promise.js';
import type { Admission } from '../../limiter/admission.js';
import type { Charge } from '../../limiter/charge/charge.js';
import { METER, OpenReservation } from '../../limiter/charge/reservation.js';
import type { Ending, Gauge, Pump } from '../../limiter/streams/gauge.js';
import { isAsyncIterable, IterablePump } from '../../limiter/streams/iterable-pump.js';
import { ObservablePump } from '../../limiter/streams/observable-pump.js';
import { logFault } from '../../log.js';
import type { RateLimitRequest } from '../../policy/request.js';
import type { Rule } from '../../policy/rule.js';
import type { Plan } from '../discovery/plan.js';

/**
 * Nest tells nobody when another guard or an interceptor ends a call. Where no response shows it
 * either, a handler or a stream that has not started within this time is taken to have been passed over.
 */
export const GRACE_MS = 1000;

/** The call that an attempt belongs to. */
export interface AttemptOwner {
  readonly response: 'none' | 'open' | 'left' | number | undefined;
  started(): void;
  /** @param how Absent if the handler was refused, and never ran. */
  stopped(how?: Ending['how'], error?: unknown): void;
}

/**
 * Runs a handler on one charge, and is the gauge that settles that from what the handler returns or
 * throws. A fault in `actual` or `actualOnError` is logged, and no more.
 */
export class Attempt implements Gauge {
  readonly reservation: OpenReservation | undefined;
  private readonly request: RateLimitRequest;

  /** `'measuring'` lasts until the result has been seen to its end, and `actual` has answered. */
  private stage: 'ready' | 'measuring' | 'done' | 'kept' = 'ready';
  private thrown: { error: unknown } | undefined = undefined;
  /** The last cost that `actual` gave, or its promise. */
  private cost: unknown = undefined;
  private hasFaulted = false;
  private pump: Pump | undefined = undefined;
  /** Whether the call waits for it. Over HTTP it does not for an iterable, whose end the response shows. */
  private holdsCall = false;
  private isCallOver = false;
  private grace: NodeJS.Timeout | undefined = undefined;

  constructor(
    private readonly plan: Plan,
    private readonly admission: Admission,
    private readonly charge: Charge,
    private readonly owner: AttemptOwner,
  ) {
    this.request = admission.view as RateLimitRequest;
    if (plan.settles) charge.awaitHandler();
    const isHandedOut = plan.reserves || plan.cost?.isMetering;
    this.reservation = isHandedOut ? new OpenReservation(charge, admission.claims) : undefined;
  }

  /** Whether it is still up to the handler's result what the charge comes to. */
  private get isOpen(): boolean {
    return !this.charge.isClosed && !this.charge.isMetered;
  }

  /** Each try that runs pays for itself. One that threw is priced first, to leave room for the next. */
  forNextTry(): Attempt {
    const { plan, admission, charge, stage } = this;
    if (charge.isMetered) {
      throw new Error(
        `${plan.place} is metered, and pays for one try only. Retry inside the handler`,
      );
    }
    if (stage === 'ready') return this;
    const price = (): Pending => this.thrown && this.keepUnsettled();
    const next = plan.settles ? charge.next(admission.cost, price) : charge;
    return new Attempt(plan, admission, next, this.owner);
  }

  run(handler: Function, self: unknown, args: unknown[]): unknown {
    this.stage = 'measuring';
    const starting = this.charge.start();
    if (!starting) return this.start(handler, self, args);
    return starting.then(
      () => this.start(handler, self, args),
      (refusal: unknown) => {
        this.stage = 'ready';
        this.owner.stopped();
        throw refusal;
      },
    );
  }

  item(item: unknown): void {
    const { plan, cost: earlier } = this;
    if (!plan.cost?.hasActual || !this.isOpen) return;
    try {
      const cost = adopt(plan.cost.source.actual?.(item, this.request));
      this.cost =
        cost instanceof Promise
          ? cost.catch((error: unknown) => this.noteFault(error)).then((known) => known ?? earlier)
          : (cost ?? earlier);
    } catch (error) {
      this.noteFault(error);
    }
  }

  end({ how, error }: Ending): void {
    const { holdsCall, cost } = this;
    clearTimeout(this.grace);
    if (how === 'failed' && holdsCall) this.thrown = { error };
    if (cost instanceof Promise) {
      const settling = async (): Promise<void> => this.settle(await cost, how === 'complete');
      void this.charge.engine.correct('Settling', settling);
    } else this.settle(cost, how === 'complete');
    if (how === 'left') this.abortUnsettled();
    this.holdsCall = false;
    if (holdsCall) this.owner.stopped(how, error);
  }

  /** The response has ended, so nobody will read its stream. */
  leave(): void {
    if (!this.pump) return;
    this.pump.leave();
    this.abortUnsettled();
  }

  /** The call is over. The charge stays open to a late settle. */
  conclude(uncounted: readonly Rule[]): void {
    // A try that has run is judged once, whatever becomes of later ones.
    if (this.isCallOver && this.stage !== 'ready') return;
    this.isCallOver = true;
    void this.charge.end(uncounted);
    void this.keepUnsettled();
  }

  private start(handler: Function, self: unknown, args: unknown[]): unknown {
    this.holdsCall = true;
    this.isCallOver = false;
    this.owner.started();
    let result: unknown;
    try {
      // A thenable such as an ORM's query would run once for each `then`.
      result = adopt(handler.apply(self, args));
    } catch (error) {
      this.fail(error);
    }
    if (!(result instanceof Promise)) return this.see(result);
    return result.then(this.see.bind(this), this.fail.bind(this));
  }

  /** Returns what to send in the place of the handler's result. */
  private see(result: unknown): unknown {
    const { plan, reservation } = this;
    try {
      // A `@Res()` handler returns nothing, and may still track or settle.
      if (plan.cost?.isMetering && result !== undefined && this.isOpen)
        result = plan.cost.source[METER]?.(result, reservation as OpenReservation, this.request);
      if (isObservable(result)) return this.followObservable(result);
      if (isAsyncIterable(result)) return this.followIterable(result);
    } catch (error) {
      this.fail(error);
    }
    this.item(result);
    this.end({ how: 'complete' });
    return result;
  }

  private fail(error: unknown): never {
    this.end({ how: 'failed', error });
    throw error;
  }

  /** An async iterable that it emits is the real stream, and takes over. */
  private followObservable(source: Observable<unknown>): unknown {
    const unwrap = (item: unknown): unknown =>
      this.pump === pump && isAsyncIterable(item) ? this.followIterable(item) : item;
    const pump: Pump = new ObservablePump(source.pipe(map(unwrap)), {
      item: (item) => (this.pump === pump ? this.item(item) : undefined),
      end: (ending) => (this.pump === pump ? this.end(ending) : undefined),
    });
    return this.follow(pump).stream;
  }

  private followIterable(source: AsyncIterable<unknown>): unknown {
    const pump = new IterablePump(source, this);
    if (this.owner.response === 'none') return this.follow(pump).stream;
    // Only `actual` needs the items. Without it the source is sent as it is, and never pumped.
    const readsItems = this.plan.cost?.hasActual && this.isOpen;
    this.holdsCall = false;
    this.follow(pump);
    this.owner.stopped('complete');
    return readsItems ? pump.stream : source;
  }

  private follow(pump: Pump): Pump {
    const { response } = this.owner;
    this.pump = pump;
    if (response === 'none')
      this.grace = inBackground(GRACE_MS, () => pump.hasStarted || this.leave());
    else if (response !== 'open') this.leave();
    return pump;
  }

  /** What was seen of a stream that was cut short may not be all, so it earns no refund. */
  private settle(cost: unknown, isComplete: boolean): void {
    try {
      if (cost !== undefined && this.isOpen)
        void this.charge.settle(cost, isComplete && !this.hasFaulted ? 'exact' : 'partial');
    } catch (error) {
      this.noteFault(error);
    }
    this.stage = 'done';
    if (this.isCallOver) void this.keepUnsettled();
  }

  private keepUnsettled(): Pending {
    const { charge, plan, thrown, stage } = this;
    if (stage === 'measuring' || stage === 'kept' || !this.isOpen) return;
    if (thrown) return charge.engine.correct('Settling', () => this.keepAfterError(thrown.error));
    // A handler that has the reservation may settle long after its response.
    if (stage === 'ready' || !plan.reserves) void charge.keep();
  }

  private async keepAfterError(error: unknown): Promise<void> {
    const { charge, plan } = this;
    this.stage = 'kept';
    try {
      const answer = adopt(plan.cost?.source.actualOnError?.(error, this.request));
      await charge.keep((answer instanceof Promise ? await answer : answer) ?? undefined);
    } catch (fault) {
      this.noteFault(fault);
      await charge.keep();
    }
  }

  private abortUnsettled(): void {
    if (this.reservation?.isClosed === false) this.reservation.abort();
  }

  private noteFault(error: unknown): void {
    if (!this.hasFaulted) logFault(`The actual cost of ${this.plan.place}`, error);
    this.hasFaulted = true;
  }
}
