import { inBackground } from '../../core/background.js';
import type { Rule, RuleClaim } from '../../policy/rule.js';
import { givesBack } from '../../stores/claim.js';
import { logFault } from '../../log.js';

type Attributes = Record<string, string | boolean>;

interface InstrumentOptions {
  description: string;
  unit: string;
  advice?: { explicitBucketBoundaries: number[] };
}

interface Counter {
  add(value: number, attributes?: Attributes): void;
}

interface Histogram {
  record(value: number, attributes?: Attributes): void;
}

type Observer = (result: { observe(value: number, attributes?: Attributes): void }) => void;

interface ObservableUpDownCounter {
  addCallback(callback: Observer): void;
  removeCallback(callback: Observer): void;
}

/** What is used of an OpenTelemetry `Meter`, so that no app needs its package to type-check. */
export interface MetricsMeter {
  createCounter(name: string, options?: InstrumentOptions): Counter;
  createHistogram(name: string, options?: InstrumentOptions): Histogram;
  createObservableUpDownCounter(name: string, options?: InstrumentOptions): ObservableUpDownCounter;
}

const LATENCY_BOUNDS_S = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5];

const IN_UNITS = 'in the unit of each limit';
const OUTCOMES = ['allowed', 'refused', 'would_refuse'] as const;

const LONGEST_DELAY_MS = 1000;

/** Bounds the memory, and the pause that handing the sums over makes. */
const MAX_LIMITS = 256;

/** What has happened on one limit since it was last reported. */
class LimitSums {
  readonly decided = { allowed: 0, refused: 0, would_refuse: 0 };
  /** Without the store. */
  readonly degraded = { allowed: 0, refused: 0, would_refuse: 0 };
  charged = 0;
  refunded = 0;

  constructor(readonly rule: Rule) {}
}

/**
 * The OpenTelemetry instruments. Attributes come from configuration, and never from a caller. It adds
 * up between reports, since one `add` to a counter takes as long as ten decisions.
 */
export class Metrics {
  private readonly decisions: Counter;
  private readonly charged: Counter;
  private readonly refunded: Counter;
  private readonly latency: Histogram;
  private readonly storeStatus: ObservableUpDownCounter;
  private readonly storeAttributes: Attributes;
  private sums = new Map<string, LimitSums>();
  private timer: NodeJS.Timeout | undefined;
  private nodesDown = 0;
  /** From then on no collection asks for the sums, and the process may end before their timer. */
  private isClosed = false;

  constructor(meter: MetricsMeter, storeKind: string) {
    this.storeAttributes = { 'rate_limit.store.type': storeKind };
    const counter = (name: string, unit: string, description: string): Counter =>
      meter.createCounter(`rate_limit.${name}`, { description, unit });
    this.decisions = counter('decisions', '{decision}', 'Requests judged, once for each limit.');
    this.charged = counter('charged_tokens', '{token}', `Amounts charged, ${IN_UNITS}.`);
    this.refunded = counter('refunded_tokens', '{token}', `Amounts given back, ${IN_UNITS}.`);
    this.latency = meter.createHistogram('rate_limit.store.duration', {
      description: 'Time until a shared store answered a batch of operations.',
      unit: 's',
      advice: { explicitBucketBoundaries: LATENCY_BOUNDS_S },
    });
    this.storeStatus = meter.createObservableUpDownCounter('rate_limit.store.status', {
      description: '1 for the state that the store is in. It is down while any of its nodes is.',
      unit: '1',
    });
    this.storeStatus.addCallback(this.observeStore);
  }

  decided(claims: readonly RuleClaim[]): void {
    for (let index = 0; index < claims.length; index++) {
      const { retryAfterMs, degraded, rule } = claims[index];
      const sums = this.sumsOf(claims[index]);
      const refusal = rule.dryRun ? 'would_refuse' : 'refused';
      (degraded ? sums.degraded : sums.decided)[retryAfterMs === 0 ? 'allowed' : refusal]++;
    }
    if (this.isClosed) this.flush();
  }

  /** @param isCredit Whether their operation gives back. Slots and holds are not counted. */
  moved(claims: readonly RuleClaim[], isCredit: boolean): void {
    for (let index = 0; index < claims.length; index++) {
      const claim = claims[index];
      const { amount, budget, calendar, spending, isRepeat } = claim;
      if (amount === 0 || isRepeat || budget.holdsSlots || (calendar && spending !== 'final'))
        continue;
      this.sumsOf(claim)[isCredit || givesBack(claim) ? 'refunded' : 'charged'] += amount;
    }
    if (this.isClosed) this.flush();
  }

  storeAnswered(seconds: number): void {
    this.latency.record(seconds, this.storeAttributes);
  }

  storeChanged(isUp: boolean): void {
    this.nodesDown += isUp ? -1 : 1;
  }

  close(): void {
    this.isClosed = true;
    this.flush();
    this.storeStatus.removeCallback(this.observeStore);
  }

  private sumsOf({ rule, budget }: RuleClaim): LimitSums {
    let sums = this.sums.get(budget.id);
    if (sums) return sums;
    if (this.sums.size === MAX_LIMITS) this.flush();
    this.timer ??= inBackground(LONGEST_DELAY_MS, () => this.flush());
    this.sums.set(budget.id, (sums = new LimitSums(rule)));
    return sums;
  }

  private flush(): void {
    const { sums } = this;
    this.sums = new Map();
    clearTimeout(this.timer);
    this.timer = undefined;
    try {
      for (const each of sums.values()) this.report(each);
    } catch (error) {
      logFault('The meter', error);
    }
  }

  private report({ rule, decided, degraded, charged, refunded }: LimitSums): void {
    const add = (counter: Counter, sum: number, attributes: Attributes): void => {
      if (sum === 0) return;
      counter.add(sum, {
        'rate_limit.policy.name': rule.scope.label,
        'rate_limit.limit.name': rule.name,
        ...attributes,
      });
    };
    for (const outcome of OUTCOMES) {
      const attributes = { 'rate_limit.outcome': outcome };
      add(this.decisions, decided[outcome], { ...attributes, 'rate_limit.degraded': false });
      add(this.decisions, degraded[outcome], { ...attributes, 'rate_limit.degraded': true });
    }
    add(this.charged, charged, { 'rate_limit.limit.unit': rule.unit });
    add(this.refunded, refunded, { 'rate_limit.limit.unit': rule.unit });
  }

  /** The SDK calls this before it reads any counter, so each collection is up to date. */
  private readonly observeStore: Observer = (result) => {
    this.flush();
    const current = this.nodesDown === 0 ? 'up' : 'down';
    for (const state of ['up', 'down']) {
      const attributes = { ...this.storeAttributes, 'rate_limit.store.state': state };
      result.observe(state === current ? 1 : 0, attributes);
    }
  };
}
