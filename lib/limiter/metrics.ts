import type { RuleClaim } from '../policy/rule-claim.js';
import type { Verdict } from '../stores/store.js';
import type { Ruling } from './decision.js';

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

/** The OpenTelemetry instruments. Attributes come from configuration, and never from a caller. */
export class Metrics {
  private readonly decisions: Counter;
  private readonly charged: Counter;
  private readonly refunded: Counter;
  private readonly latency: Histogram;
  private readonly storeStatus: ObservableUpDownCounter;
  private readonly storeAttributes: Attributes;
  private nodesDown = 0;

  constructor(meter: MetricsMeter, storeKind: string) {
    this.storeAttributes = { 'rate_limit.store.type': storeKind };
    this.decisions = meter.createCounter('rate_limit.decisions', {
      description: 'Requests judged, once for each limit.',
      unit: '{decision}',
    });
    this.charged = meter.createCounter('rate_limit.charged_tokens', {
      description: 'Amounts charged, in the unit of each limit.',
      unit: '{token}',
    });
    this.refunded = meter.createCounter('rate_limit.refunded_tokens', {
      description: 'Amounts given back, in the unit of each limit.',
      unit: '{token}',
    });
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

  decided({ claims, verdicts }: Ruling): void {
    claims.forEach((claim, index) => {
      const { retryAfterMs, degraded } = verdicts[index];
      const refusal = claim.dryRun ? 'would_refuse' : 'refused';
      this.decisions.add(1, {
        ...attributesOf(claim),
        'rate_limit.outcome': retryAfterMs === 0 ? 'allowed' : refusal,
        'rate_limit.degraded': degraded,
      });
    });
  }

  moved(way: 'charged' | 'refunded', claims: readonly RuleClaim[], verdicts: Verdict[]): void {
    const counter = way === 'charged' ? this.charged : this.refunded;
    claims.forEach((claim, index) => {
      const { amount } = verdicts[index];
      if (amount === 0 || claim.budget.holdsSlots) return;
      counter.add(amount, { ...attributesOf(claim), 'rate_limit.limit.unit': claim.rule.unit });
    });
  }

  storeAnswered(seconds: number): void {
    this.latency.record(seconds, this.storeAttributes);
  }

  storeChanged(isUp: boolean): void {
    this.nodesDown += isUp ? -1 : 1;
  }

  close(): void {
    this.storeStatus.removeCallback(this.observeStore);
  }

  private readonly observeStore: Observer = (result) => {
    const current = this.nodesDown === 0 ? 'up' : 'down';
    for (const state of ['up', 'down']) {
      const attributes = { ...this.storeAttributes, 'rate_limit.store.state': state };
      result.observe(state === current ? 1 : 0, attributes);
    }
  };
}

function attributesOf({ rule }: RuleClaim): Attributes {
  return { 'rate_limit.policy.name': rule.scope.label, 'rate_limit.limit.name': rule.name };
}
