import { type ExecutionContext, HttpException } from '@nestjs/common';
import { inBackground } from '../../core/background.js';
import { adopt, type MaybePromise, type Pending, rejection } from '../../core/maybe-promise.js';
import { Admission } from '../../limiter/admission.js';
import type { Reservation } from '../../limiter/charge/reservation.js';
import type { Ending } from '../../limiter/streams/gauge.js';
import { BadInputException, type RateLimitRequest } from '../../policy/request.js';
import type { Rule, RuleClaim } from '../../policy/rule.js';
import { StoreUnavailableException } from '../../stores/store.js';
import { isOwnException } from '../../transports/error-payload.js';
import { toGraphqlError } from '../../transports/graphql.js';
import { LazyEarlyRequest, type RequestSource } from '../../transports/request-views.js';
import type { Origin } from '../../transports/transport.js';
import { transportOf } from '../../transports/transports.js';
import type { Plan } from '../discovery/plan.js';
import { Anchor } from './anchor.js';
import { Attempt, type AttemptOwner, GRACE_MS } from './attempt.js';

/** How a call ended. Nobody knows whether one that was `'left'` would have failed. */
type Outcome = Ending['how'];

/**
 * One request to a handler. It runs the admission before the app's guards and after them. Where a
 * charge depends on how the request ends, it follows the handler and the response to their ends.
 */
export class Call implements RequestSource, AttemptOwner {
  readonly raw: unknown;
  readonly handler: string;
  address: string | undefined = undefined;
  /** What `@Reserved()` gives. A further try gets its own in the place of this. */
  reservation: Reservation | undefined = undefined;
  /** Absent while it is not followed. `'none'` is for a transport whose result is the response. */
  response: 'none' | 'open' | 'left' | number | undefined = undefined;

  private readonly args: unknown[];
  private readonly admission: Admission;
  /** The limits that the response's headers show. */
  private shown: readonly RuleClaim[] | undefined = undefined;
  /** False while a function in the `headers` option waits for the app's guards. */
  private areHeadersComplete = true;
  /** Present once every guard has let it through: one for each of its charges. */
  private attempts: Attempt[] | undefined = undefined;
  /** How many decisions, tries and streams are under way. */
  private running = 0;
  /** Absent until the handler has started, or a limit or a pipe has turned it away. */
  private outcome: Outcome | undefined = undefined;
  private error: unknown = undefined;
  private grace: NodeJS.Timeout | undefined = undefined;
  private waiting: AbortController | undefined = undefined;
  private stopWatchingClient: (() => void) | undefined = undefined;

  constructor(
    readonly plan: Plan,
    readonly context: ExecutionContext,
  ) {
    this.args = context.getArgs();
    this.raw = plan.transport.rawOf(this.args);
    this.handler = plan.place;
    this.admission = new Admission(plan);
  }

  origin(): Origin {
    return this.plan.transport.originOf(this.args);
  }

  /** Runs the admission before the app's guards, or after them. A plain boolean saves Nest an `await`. */
  pass(isLate: boolean): MaybePromise<boolean> {
    this.running++;
    clearTimeout(this.grace);
    try {
      const { addresses } = this.plan.runtime.reader;
      const deciding = isLate
        ? this.admitLate()
        : this.admission.run(new LazyEarlyRequest(this, addresses));
      if (!deciding) return this.answer(isLate);
      return deciding.then(
        () => this.answer(isLate),
        (error: unknown) => this.turnAway(error, 0),
      );
    } catch (error) {
      return this.turnAway(error, 0);
    }
  }

  /** Runs the handler, and returns what Nest is to send. It never runs unpaid. */
  run(handler: Function, self: unknown, args: unknown[]): unknown {
    const attempts = this.attempts as Attempt[];
    const last = attempts[attempts.length - 1];
    const attempt = last.forNextTry();
    if (attempt !== last) attempts.push(attempt);
    if (attempt.reservation !== this.reservation && this.reservation)
      args = args.map((each) => (each === this.reservation ? attempt.reservation : each));
    this.running++;
    clearTimeout(this.grace);
    if (attempt.reservation) this.watchClient();
    return attempt.run(handler, self, args);
  }

  started(): void {
    // An interceptor may run a handler again, and then the last try counts.
    if (this.running === 1 || !this.outcome) [this.outcome, this.error] = ['complete', undefined];
  }

  stopped(outcome?: Outcome, error?: unknown): void {
    if (outcome && outcome !== 'complete') [this.outcome, this.error] = [outcome, error];
    this.running--;
    this.review();
  }

  /** A pipe has ended the call before its handler. */
  rejected(error: unknown): void {
    this.running++;
    this.stopped('failed', error);
  }

  private admitLate(): Pending {
    const { admission, plan } = this;
    if (!admission.postponed && !plan.cost?.seesResult && this.areHeadersComplete) return;
    const request = plan.runtime.reader.late(this, this.origin());
    if (plan.wait && admission.postponed && !plan.runtime.dryRun) return this.wait(request);
    return request instanceof Promise
      ? request.then((known) => admission.run(known))
      : admission.run(request);
  }

  private async wait(reading: MaybePromise<RateLimitRequest>): Promise<void> {
    const { signal } = (this.waiting = new AbortController());
    this.follow();
    this.watchClient();
    const request = await reading;
    await this.admission.run(request, await this.plan.wait?.of(request, signal));
  }

  private answer(isLate: boolean): MaybePromise<boolean> {
    const { admission, plan } = this;
    const { charge } = admission;
    if (admission.isRefused) {
      const { refusal } = admission;
      return this.turnAway(refusal, refusal.decision.retryAfterMs);
    }
    if (this.shown !== admission.claims || !this.areHeadersComplete) this.writeHeaders(0);
    if (charge?.dependsOnEnd) this.follow();
    if (isLate && charge && this.response !== undefined) {
      const attempt = new Attempt(plan, admission, charge, this);
      this.attempts = [attempt];
      if (plan.reserves) this.reservation = attempt.reservation;
      Anchor.attach(plan.transport.anchorOf(this.args), this);
      // Where nothing would show that the handler starts, it is taken to.
      if (plan.lacks.includes('interceptors')) this.run(() => {}, undefined, []);
    }
    this.stopped();
    return true;
  }

  /** What has been charged stays, unless a limit has refused the call or its store has failed. */
  private turnAway(error: unknown, retryAfterMs: number): Promise<never> {
    const { charge } = this.admission;
    if (error instanceof StoreUnavailableException) void charge?.refuse();
    this.writeHeaders(retryAfterMs);
    if (charge?.dependsOnEnd) this.follow();
    this.stopped('failed', error);
    const reason =
      this.plan.lacks.includes('filters') && isOwnException(error) ? toGraphqlError(error) : error;
    return Promise.resolve(rejection(reason));
  }

  private writeHeaders(retryAfterMs: number): void {
    const { admission, plan } = this;
    const isRewrite = this.shown !== undefined;
    if (admission.claims.length === 0 && !isRewrite) return;
    const response = plan.handler.isField ? undefined : plan.transport.headersOf?.(this.args);
    if (!response) return;
    const { headers } = plan.runtime;
    this.shown = admission.claims;
    this.areHeadersComplete = plan.transport.sharesResponse
      ? headers.writeTightest(admission, response, admission.hasLifted)
      : headers.write(admission, response, isRewrite, retryAfterMs);
  }

  private follow(): void {
    if (this.response !== undefined) return;
    this.response = 'open';
    const isWatched = this.plan.transport.watchResponse?.(this.args, (status) => {
      this.response = status ?? 'left';
      if (status === undefined) this.noteLeaving();
      for (const attempt of this.attempts ?? []) attempt.leave();
      this.review();
    });
    if (!isWatched) this.response = 'none';
  }

  private watchClient(): void {
    if (this.response === 'left') this.noteLeaving();
    else if (this.response === 'none')
      this.stopWatchingClient ??= this.plan.transport.watchClient?.(this.args, () =>
        this.noteLeaving(),
      );
  }

  private noteLeaving(): void {
    this.waiting?.abort(new BadInputException('The client left while it waited for its turn'));
    for (const { reservation } of this.attempts ?? []) reservation?.abort();
  }

  /** The call is over when its handler is done, and its response too. */
  private review(): void {
    const { response, outcome } = this;
    if (this.running > 0 || response === undefined || response === 'open') return;
    clearTimeout(this.grace);
    if (typeof response === 'number')
      this.end(response >= 400 || !this.attempts ? 'failed' : (outcome ?? 'complete'));
    else if (!outcome && this.admission.charge?.dependsOnEnd)
      this.grace = inBackground(GRACE_MS, () => this.end('left'));
    else this.end(outcome && response === 'none' ? outcome : 'left');
  }

  /** An interceptor or a slow pipe may still start the handler, and the call then ends again. */
  private end(outcome: Outcome): void {
    const { admission, attempts } = this;
    this.stopWatchingClient?.();
    this.stopWatchingClient = undefined;
    const uncounted: Rule[] = [];
    for (const { rule } of admission.claims) {
      if (rule.count === 'all' || outcome === 'left') continue;
      if (this.hasFailed(rule, outcome) === (rule.count === 'successes')) uncounted.push(rule);
    }
    if (attempts) return attempts.forEach((attempt) => attempt.conclude(uncounted));
    void admission.charge?.end(uncounted);
    void admission.charge?.keep();
  }

  /** By a limit's own measure. Returns undefined where that fails, and the charge then stays. */
  private hasFailed({ isFailure, name }: Rule, outcome: Outcome): boolean | undefined {
    if (!isFailure) return outcome === 'failed';
    const { response, error, plan } = this;
    const ofError = error instanceof HttpException ? error.getStatus() : 500;
    const status = typeof response === 'number' ? response : outcome === 'failed' ? ofError : 200;
    try {
      const answer = adopt<unknown>(isFailure({ status, error }));
      if (!(answer instanceof Promise)) return Boolean(answer);
      answer.catch(() => {});
      throw new TypeError('It must not be async');
    } catch (fault) {
      plan.engine.reporter.fault(`isFailure of the limit "${name}" on ${plan.place}`, fault);
      return undefined;
    }
  }
}

/** Interceptors and parameter decorators get another context, with the same arguments. */
export function admittedCall(context: ExecutionContext): Call | undefined {
  return Anchor.valueAt<Call>(transportOf(context)?.anchorOf(context.getArgs()));
}
