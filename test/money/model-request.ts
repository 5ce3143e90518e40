import { Bill, type Outcome } from './model-bill.js';
import type { Account, ModelStore } from './model-store.js';

/** When a request is over and what that does to its bills, as the manual tells it. */

export const ROUTES = ['flat', 'guess', 'actual', 'reserved', 'both', 'manual'] as const;

export interface Job {
  via: 'http' | 'message';
  /**
   * `'flat'` has a plain cost, `'guess'` an estimate alone, `'both'` an `actual` and `@Reserved()`,
   * and `'manual'` `@Reserved()` with no `@TokenCost`.
   */
  route: (typeof ROUTES)[number];
  estimate: number;
  /** Whether `actual` and `actualOnError` are async. */
  isSlow: boolean;
}

/** What `actual` makes of a result or an item. */
export type Reading = number | 'nothing' | 'fault';

export type StreamKind = 'observable' | 'iterable';

/** One run of the handler. */
export interface Try {
  bill: Bill;
  state: 'running' | StreamKind | 'done';
  lastCost?: number;
  hasFault?: boolean;
  /** The request has ended since, and that has had its effect. */
  isConcluded?: boolean;
  /** Present if it threw: what `actualOnError` makes of the error. */
  thrown?: { cost: number | undefined };
}

/** "A call whose handler has not started within a second is taken to be over." */
const GRACE_MS = 1000;

export class ModelRequest {
  stage: 'guards' | 'interceptor' | 'turned away' = 'guards';
  response: 'open' | 'left' | number = 'open';
  readonly tries: Try[] = [];
  readonly bills: Bill[];
  /** How long it may yet take to start. */
  private graceMs: number | undefined;

  private outcome: Outcome = 'success';
  /** The last try counts, and one that was refused is judged by how the request ends. */
  private isTryRefused = false;

  constructor(
    readonly job: Job,
    private readonly store: ModelStore,
  ) {
    this.bills = [new Bill(store, job.route === 'manual' ? 1 : job.estimate, false)];
    if (this.bill.admitOn(store.accounts.filter((each) => this.isEarly(each)))) this.refuse();
    this.review();
  }

  get bill() {
    return this.bills.at(-1)!;
  }

  /** How many timers may wait to see whether its handler starts, or its streams do. */
  get graces() {
    const streams = this.tries.filter(
      ({ state }) => state === 'observable' || state === 'iterable',
    );
    return (this.graceMs === undefined ? 0 : 1) + (this.isHttp ? 0 : streams.length);
  }

  get reserves() {
    return ['reserved', 'both', 'manual'].includes(this.job.route);
  }

  get hasActual() {
    return this.job.route === 'actual' || this.job.route === 'both';
  }

  private get settles() {
    return this.reserves || this.hasActual;
  }

  private get isHttp() {
    return this.job.via === 'http';
  }

  /** "A request that another guard turns away keeps its early charges." */
  guard(verdict: 'pass' | 'reject' | 'exempt') {
    const { bill } = this;
    if (verdict === 'reject') {
      this.stage = 'turned away';
      return this.answer(403);
    }
    if (verdict === 'exempt') {
      bill.giveBack(() => true);
      bill.items = [];
    } else if (bill.admitOn(this.store.accounts.filter((account) => !this.isEarly(account)))) {
      this.refuse();
      return this.review();
    }
    this.stage = 'interceptor';
    bill.awaitsHandler = true;
    bill.hasOutcome = bill.isOverdue = false;
    bill.isOpen = this.settles;
    // "A plain cost is final, even if the handler never starts."
    bill.isClosed = !this.settles;
    bill.isEstimate = this.job.route !== 'flat';
    this.review();
  }

  /** Over HTTP only the response shows that a pipe has rejected. */
  rejectInPipe() {
    if (this.isHttp) return;
    this.outcome = 'failure';
    this.review();
  }

  /** "A handler never runs unpaid." Gives whether it runs. */
  start() {
    const last = this.tries.at(-1);
    if (this.settles && last?.bill === this.bill) {
      // "A handler under @TokenCost(llm) pays for one try."
      if (this.bill.isTracked) return false;
      // "Each try is paid for."
      if (last.thrown) this.conclude(this.bill, last);
      this.bills.push(this.bill.next());
      last.bill.deliver();
    }
    this.isTryRefused = this.bill.start() !== undefined;
    if (this.isTryRefused) {
      this.review();
      return false;
    }
    if (!this.isRunning) this.outcome = 'success';
    this.tries.push({ bill: this.bill, state: 'running' });
    this.graceMs = undefined;
    return true;
  }

  return(attempt: Try, reading: Reading) {
    this.read(attempt, reading);
    this.finish(attempt, 'success');
  }

  throw(attempt: Try, cost: number | undefined) {
    this.finish(attempt, 'failure', cost);
  }

  stream(attempt: Try, kind: StreamKind) {
    attempt.state = kind;
    // Nobody reads the stream of a response that has ended.
    if (this.isHttp && this.response !== 'open') this.finish(attempt, 'unknown');
    else this.review();
  }

  /** An item that was asked for before the response ended may still carry the usage. */
  emit(attempt: Try, reading: Reading) {
    this.read(attempt, reading);
    if (this.endsWithResponse(attempt) && this.response !== 'open') this.finish(attempt, 'unknown');
  }

  finish(attempt: Try, outcome: Outcome, costOnError?: number) {
    const { bill, lastCost, hasFault } = attempt;
    const isHandler = !this.endsWithResponse(attempt);
    const isComplete = outcome === 'success' && (isHandler || this.response === 'open');
    attempt.state = 'done';
    if (lastCost !== undefined && !bill.isTracked) bill.settle(lastCost, isComplete && !hasFault);
    if (isHandler && outcome === 'failure') attempt.thrown = { cost: costOnError };
    if (isHandler && outcome !== 'success') this.outcome = outcome;
    this.review();
  }

  answer(status: number) {
    if (this.response !== 'open') return;
    this.response = status;
    if (this.isHttp) this.review();
  }

  leave() {
    this.response = 'left';
    if (this.isHttp) this.review();
  }

  pass(ms: number) {
    if (this.graceMs === undefined || (this.graceMs -= ms) > 0) return;
    this.end('unknown');
  }

  private read(attempt: Try, reading: Reading) {
    if (!this.hasActual) return;
    if (reading === 'fault') attempt.hasFault = true;
    else if (reading !== 'nothing') attempt.lastCost = reading;
  }

  /** "Over HTTP, a handler that returns an async iterable has finished." */
  private endsWithResponse({ state }: Try) {
    return this.isHttp && state === 'iterable';
  }

  private get isRunning() {
    return this.tries.some((each) => each.state !== 'done' && !this.endsWithResponse(each));
  }

  private refuse() {
    this.stage = 'turned away';
    this.outcome = 'failure';
    this.bill.refuse();
    if (this.response === 'open') this.response = 429;
  }

  /** "A failure is a throw, or a status from 400. A request that the client aborts keeps its charge." */
  private review() {
    const { response } = this;
    if (this.isRunning || (this.isHttp && response === 'open')) return;
    if (this.isHttp && response !== 'left') {
      this.end((response as number) >= 400 ? 'failure' : this.outcome);
    } else if (this.tries.length === 0 && this.outcome !== 'failure') this.graceMs = GRACE_MS;
    else this.end(this.isHttp ? 'unknown' : this.outcome);
  }

  private end(outcome: Outcome) {
    this.graceMs = undefined;
    for (const bill of this.bills) {
      const attempt = this.tries.findLast((each) => each.bill === bill);
      const isUndecided = !attempt || (this.isTryRefused && bill === this.bill);
      if (isUndecided || !bill.hasOutcome) bill.end(outcome);
      this.conclude(bill, attempt);
    }
  }

  private conclude(bill: Bill, attempt: Try | undefined) {
    if (attempt?.isConcluded) return;
    const isBeingMeasured = this.hasActual && attempt?.state === 'iterable';
    if (bill.isClosed || bill.isTracked || isBeingMeasured) return;
    if (attempt) attempt.isConcluded = true;
    const costOnError = this.hasActual ? attempt?.thrown?.cost : undefined;
    if (costOnError !== undefined) bill.correct(costOnError, true);
    // "It works after the response has closed."
    else if (!attempt || attempt.thrown || !this.reserves) bill.keep();
  }

  /** "A limit is early unless this table lists it." The slots are keyed by `'user'`. */
  private isEarly({ spec: { unit, count } }: Account) {
    const isPriced = unit === 'tokens' && this.job.route !== 'manual';
    return unit !== 'slots' && !isPriced && count !== 'successes';
  }
}
