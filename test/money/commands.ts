import { InternalServerErrorException, RequestTimeoutException } from '@nestjs/common';
import fc from 'fast-check';
import { LlmCost } from 'nestjs-token-limiter/llm';
import { Subject, type Subscription } from 'rxjs';
import { expect } from 'vitest';
import { allowSteps, compare } from './compare.js';
import { HOUR_MS, type Model } from './model.js';
import type { Bill } from './model-bill.js';
import { type ModelRequest, ROUTES, type StreamKind, type Try } from './model-request.js';
import { POLICIES, type Strings } from './routes.js';
import { CALLER, type Stage } from './stage.js';

/** All that can happen to a call. Each command does it to the model and to the app. */

interface Definition<Arguments, Target> {
  arguments: fc.Arbitrary<Arguments>;
  /** What it could be done to now. */
  targets(model: Model, given: Arguments): Target[];
  /** Whether a store or a clock decides what comes of it, so that it cannot be left on its way. */
  isDecision?: boolean;
  /** Whether it may make a final charge open again. */
  reopens?: boolean;
  /** Whether what comes of it depends on the store's keeping up, before it and after. */
  needsQuiet?(this: void, target: Target): boolean;
  /** Whether the reply to its first operation may be lost. */
  mayLoseReply?(this: void, target: Target): boolean;
  run(target: Target, given: Arguments, model: Model, stage: Stage): unknown;
}

const sometimes = (oneIn: number) => fc.nat(oneIn - 1).map((value) => value === oneIn - 1);

/** Mostly the latest, so that calls get far. */
const pick = fc.nat(9).map((value) => Math.max(value - 5, 0));

function command<Arguments, Target>(name: string, definition: Definition<Arguments, Target>) {
  const { isDecision, mayLoseReply } = definition;
  const choices = fc.tuple(definition.arguments, pick, sometimes(3), sometimes(12));
  return choices.map(([given, pick, hurries, loses]): fc.AsyncCommand<Model, Stage> => ({
    check: (model) => definition.targets(model, given).length > 0,
    async run(model, stage) {
      const targets = definition.targets(model, given);
      const target = targets.at(-1 - (pick % targets.length))!;
      const losesReply = loses && canLoseReply(model) && mayLoseReply?.(target);
      const needsQuiet = definition.needsQuiet?.(target);
      const dependsOnOrder = (isDecision && !model.setup.isAmple) || needsQuiet;
      // A charge that is final for an instant need not be told.
      const mayOvertake = definition.reopens && (model.charges.length > 0 || model.quota);
      if (losesReply || dependsOnOrder || mayOvertake || stage.pricing > 0) await stage.settle();
      if (losesReply) model.store.goDown((stage.backend.state = 'losing'));

      await definition.run(target, given, model, stage);
      if (losesReply) {
        model.catchUpQuota();
        model.store.goDown('down');
        await stage.settle();
        await stage.goDown();
      }
      await compare(model, stage, hurries && !losesReply && !needsQuiet);
    },
    toString: () =>
      `${name}(${JSON.stringify(given) ?? ''}) #${pick}${hurries ? ' hurried' : ''}${loses ? ' losing' : ''}`,
  }));
}

/** A slot whose reply is lost is held until its lease ends, which the model leaves out. */
function canLoseReply({ setup, store }: Model) {
  const hasSlots = setup.limits.some(({ unit }) => unit === 'slots');
  return setup.store === 'faulty' && store.state === 'up' && !hasSlots;
}

/** What an outage held back is sent only if the charge is still final when its turn comes. */
const isStored = ({ items }: Bill) =>
  items.every(({ pieces }) => pieces.every(({ kind }) => kind === 'stored' || kind === 'quota'));

const cost = fc.oneof(
  { weight: 12, arbitrary: fc.integer({ min: 1, max: 400 }) },
  { weight: 1, arbitrary: fc.constantFrom(0, 5000) },
);
const reading = fc.oneof(
  { weight: 3, arbitrary: cost },
  { weight: 1, arbitrary: fc.constantFrom('nothing' as const, 'fault' as const) },
);
/** Whether the interceptor passes on how a try ends, or holds that back to try again. */
const retries = sometimes(3);
const none = fc.constant(undefined);
const once = () => [undefined];

// Requests

const requestsWhere = (isChosen: (request: ModelRequest) => boolean) => (model: Model) =>
  model.requests.filter(isChosen);
const stringsOf = (request: ModelRequest, { requests }: Model, stage: Stage) =>
  stage.requests[requests.indexOf(request)];

function answer(request: ModelRequest, { reply }: Strings, status: number) {
  // Nest 12 closes the streams that an answer has replaced, and so does this on every version.
  for (const attempt of request.job.via === 'http' ? request.tries : []) {
    if (attempt.state !== 'iterable') continue;
    request.finish(attempt, 'unknown');
    void consumers.get(attempt)!.iterator.return();
  }
  request.answer(status);
  if (status === 408) reply.error(new RequestTimeoutException());
  else if (status >= 400) reply.error(new InternalServerErrorException());
  reply.next('Done');
  reply.complete();
}

const arrive = command('arrive', {
  arguments: fc.record({
    via: fc.constantFrom('http' as const, 'message' as const),
    route: fc.constantFrom(...ROUTES, 'reserved', 'both', 'actual'),
    estimate: cost,
    isSlow: sometimes(3),
  }),
  targets: once,
  isDecision: true,
  mayLoseReply: () => true,
  async run(_, job, model, stage) {
    model.arrive(job);
    stage.arrive(job);
    await stage.settle();
    const reachesGuard = model.requests.at(-1)!.stage === 'guards';
    expect(stage.requests.at(-1)!.passGuard !== undefined, 'admitted early').toBe(reachesGuard);
  },
});

const guard = command('guard', {
  arguments: fc.constantFrom(...(Array(8).fill('pass') as 'pass'[]), 'reject', 'exempt'),
  targets: (model, verdict) =>
    model.requests.filter(
      ({ stage }) => stage === 'guards' && (verdict !== 'exempt' || model.setup.hasSkip),
    ),
  isDecision: true,
  reopens: true,
  mayLoseReply: ({ bill }) => isStored(bill),
  async run(request, verdict, model, stage) {
    const strings = stringsOf(request, model, stage);
    request.guard(verdict);
    const user = { ...CALLER.user, isExempt: verdict === 'exempt' };
    strings.passGuard!(verdict === 'reject' ? undefined : user);
    await stage.settle();
    expect(strings.next !== undefined, 'admitted late').toBe(request.stage === 'interceptor');
  },
});

const isPastGuards = ({ stage }: ModelRequest) => stage === 'interceptor';

/** How the interceptor reads each try. */
const consumers = new WeakMap<Try, { subscription: Subscription; iterator?: any; source?: any }>();

const start = command('start', {
  arguments: fc.record({ pipeRejects: sometimes(8), isRepeat: sometimes(4), retries }),
  targets: (model, { isRepeat }) =>
    model.requests.filter(
      (request) =>
        isPastGuards(request) &&
        request.tries.length < 4 &&
        (isRepeat || request.tries.length === 0 || request.tries.at(-1)!.thrown),
    ),
  isDecision: true,
  reopens: true,
  needsQuiet: ({ bill }) => !isStored(bill),
  async run(request, given, model, stage) {
    const strings = stringsOf(request, model, stage);
    strings.pipeRejects = given.pipeRejects;
    if (given.pipeRejects) request.rejectInPipe();
    const starts = !given.pipeRejects && request.start();
    const consumer: any = {};
    const pull = () => consumer.iterator.next().then(({ done }) => done || pull(), Boolean);
    consumer.subscription = strings.next!.handle().subscribe({
      next(result) {
        consumer.iterator = result?.[Symbol.asyncIterator]?.();
        if (consumer.iterator && consumer.isRead) void pull();
      },
      error() {},
    });
    await stage.settle();

    expect(strings.runs.length, 'handlers that have run').toBe(request.tries.length);
    if (!starts) return given.retries || answer(request, strings, 500);
    consumers.set(request.tries.at(-1)!, consumer);
    const { reservation } = strings.runs.at(-1)!;
    if (!reservation) return;
    model.reservations.push(request.bill);
    stage.reservations.push(reservation);
  },
});

const intercept = command('answer in its place', {
  arguments: fc.constantFrom(200, 408),
  targets: requestsWhere((request) => isPastGuards(request) && request.response === 'open'),
  run: (request, status, model, stage) => answer(request, stringsOf(request, model, stage), status),
});

const leave = command('leave', {
  arguments: none,
  targets: requestsWhere(({ response }) => response === 'open'),
  async run(request, _, model, stage) {
    const strings = stringsOf(request, model, stage);
    request.leave();
    strings.leave();
    await stage.proceed();
    for (const [index, { state }] of request.tries.entries()) {
      const { reservation } = strings.runs[index];
      if (state === 'running' && reservation) expect(reservation.signal.aborted).toBe(true);
    }
  },
});

// Handlers

/** A command on a try in one of these states. Its `run` gives the status to answer with, if any. */
function onTry<Arguments>(
  name: string,
  states: Try['state'][],
  given: fc.Arbitrary<Arguments>,
  run: (it: { request: ModelRequest; attempt: Try; run; consumer }, given: Arguments) => unknown,
) {
  return command(name, {
    arguments: fc.tuple(given, retries),
    targets: ({ requests }) =>
      requests.flatMap((request) =>
        request.tries
          .filter(({ state }) => states.includes(state))
          .map((attempt) => ({ request, attempt })),
      ),
    async run({ request, attempt }, [argument, isHeldBack], model, stage) {
      const strings = stringsOf(request, model, stage);
      const real = strings.runs[request.tries.indexOf(attempt)];
      const consumer = consumers.get(attempt);
      const status = run({ request, attempt, run: real, consumer }, argument);
      await stage.proceed();
      if (typeof status === 'number' && !isHeldBack) answer(request, strings, status);
    },
  });
}

const returns = onTry('return', ['running'], reading, ({ request, attempt, run }, reading) => {
  request.return(attempt, reading);
  run.resolve({ reading });
  return 200;
});

const errorOf = (cost?: number) => Object.assign(new Error('Failed'), { reading: cost });
const costOnError = fc.option(cost, { nil: undefined, freq: 2 });

const throws = onTry('throw', ['running'], costOnError, ({ request, attempt, run }, cost) => {
  request.throw(attempt, cost);
  run.reject(errorOf(cost));
  return 500;
});

/** The items of a Subject, for a consumer that always has a read under way. */
function iterableOf(source: Subject<unknown>): AsyncIterableIterator<unknown> {
  let read: any;
  const end = () => read?.resolve({ done: true });
  source.subscribe({
    next: (value) => read.resolve({ value }),
    error: (error) => read.reject(error),
    complete: end,
  });
  return {
    [Symbol.asyncIterator]() {
      return this;
    },
    next: () => new Promise((resolve, reject) => (read = { resolve, reject })),
    return: async () => ({ done: true, value: undefined }),
  };
}

const kinds = fc.constantFrom('observable' as const, 'iterable' as const);

/** A handler's tries return one kind. Nest 12 closes an iterable by other rules beside an Observable. */
const kindOf = new WeakMap<ModelRequest, StreamKind>();

const streams = onTry(
  'stream',
  ['running'],
  kinds,
  ({ request, attempt, run, consumer }, drawn) => {
    const kind = kindOf.get(request) ?? drawn;
    kindOf.set(request, kind);
    request.stream(attempt, kind);
    consumer.source = new Subject();
    consumer.isRead = attempt.state !== 'done';
    run.resolve(kind === 'observable' ? consumer.source : iterableOf(consumer.source));
  },
);

const STREAMS: Try['state'][] = ['observable', 'iterable'];

const emits = onTry('emit', STREAMS, reading, ({ request, attempt, consumer }, reading) => {
  request.emit(attempt, reading);
  consumer.source.next({ reading });
});

const endings = fc.tuple(fc.constantFrom('success', 'failure', 'unknown' as const), costOnError);

const ends = onTry(
  'end stream',
  STREAMS,
  endings,
  ({ request, attempt, consumer }, [how, cost]) => {
    request.finish(attempt, how as any, cost);
    if (how === 'success') consumer.source.complete();
    else if (how === 'failure') consumer.source.error(errorOf(cost));
    else if (consumer.iterator) void consumer.iterator.return();
    else consumer.subscription.unsubscribe();
    return how === 'success' ? 200 : 500;
  },
);

// Code

const callInCode = command('call', {
  arguments: fc.tuple(fc.constantFrom('reserve' as const, 'reserve', 'consume'), cost),
  targets: once,
  isDecision: true,
  mayLoseReply: () => true,
  async run(_, [method, cost], model, stage) {
    const refusal = model.callInCode(method, cost);
    const result: any = await stage.resultOf<unknown>(
      stage.limiter[method](POLICIES, CALLER, { cost }),
    );
    expect(typeof result === 'number' ? result : undefined, 'the refusal').toBe(refusal);
    if (!refusal && method === 'reserve') stage.reservations.push(result);
  },
});

/** A command on a reservation that the app has in hand. */
function byHand<Arguments>(
  name: string,
  given: fc.Arbitrary<Arguments>,
  isChosen: (bill: Bill) => boolean,
  run: (bill: Bill, reservation: any, given: Arguments, stage: Stage) => unknown,
) {
  return command(name, {
    arguments: given,
    targets: ({ reservations }) => reservations.filter(isChosen),
    isDecision: name === 'extend',
    reopens: name === 'track',
    // A meter that comes before the refund of an outcome has been made keeps the estimate.
    needsQuiet: (bill) => !isStored(bill) || (name === 'track' && bill.hasOutcome),
    mayLoseReply: isStored,
    run: (bill, argument, model, stage) =>
      run(bill, stage.reservations[model.reservations.lastIndexOf(bill)], argument, stage),
  });
}

const isOpen = ({ isClosed }: Bill) => !isClosed;

const settles = byHand('settle', cost, isOpen, (bill, reservation, cost) => {
  bill.settleByHand(cost);
  void reservation.settle(cost);
});

/** "The total that was used, extensions included", even those that are still on their way. */
const overtakes = command('settle ahead of extensions', {
  arguments: fc.tuple(cost, cost),
  targets: ({ setup, store, reservations }) =>
    setup.isAmple && store.outages === 0 ? reservations.filter(isOpen) : [],
  run(bill, [more, total], model, stage) {
    const reservation = stage.reservations[model.reservations.lastIndexOf(bill)];
    bill.settleByHand(total);
    allowSteps(stage);
    void Promise.all([more, more].map((each) => reservation.extend(each)));
    void reservation.settle(total);
  },
});

const cancels = byHand('cancel', none, isOpen, (bill, reservation) => {
  bill.cancel();
  void reservation.cancel();
});

const extend = byHand('extend', cost, isOpen, (bill, reservation, cost, stage) => {
  const refusal = bill.extend(cost);
  const statusOf = ({ allowed }) => (allowed ? undefined : 429);
  const answer = reservation.extend(cost).then(statusOf, ({ status }) => status);
  stage.expectLater(answer, refusal);
});

const closesAgain = byHand(
  'close again',
  cost,
  ({ isClosed }) => isClosed,
  async (_, reservation, cost) => {
    if (cost % 2) void reservation.cancel();
    else void reservation.settle(cost);
    // `rejects` would keep each app in memory until the test ends.
    expect(await reservation.extend(cost).catch(String)).toMatch('cannot be extended');
  },
);

const llm = new LlmCost();
const providers = new WeakMap<Bill, (reply: unknown) => void>();

const tracks = byHand(
  'track',
  none,
  (bill) => isOpen(bill) && !bill.isTracked,
  (bill, reservation) => {
    bill.track();
    const reply = new Promise((resolve) => providers.set(bill, resolve));
    void llm.track(reply, reservation, { messages: [{ role: 'user', content: 'Hi' }] });
  },
);

const providerReplies = byHand(
  'provider replies',
  cost,
  (bill) => isOpen(bill) && bill.isTracked,
  (bill, _, cost) => {
    bill.settleByHand((bill.metered = cost + 1));
    providers.get(bill)!({ usage: { prompt_tokens: 1, completion_tokens: cost } });
  },
);

// Work that has an id

const ids = fc.constantFrom('a', 'b', 'c');
const ifQuota = ({ quota }: Model) => (quota ? [quota] : []);
const limitOf = ({ setup }: Model) => setup.limits.find(({ alertAt }) => alertAt)!.limit;

const reservesById = command('reserve by id', {
  arguments: fc.tuple(ids, cost, fc.constantFrom(2000, 12_000, 2 * HOUR_MS)),
  targets: ifQuota,
  needsQuiet: () => true,
  async run(quota, [id, cost, ms], model, stage) {
    const isUp = model.store.state === 'up';
    const expected = isUp ? quota.reserveById(id, cost, Date.now() + ms, limitOf(model)) : 503;
    const reserving = stage.limiter
      .reserve('budget', CALLER, { cost, id, holdFor: `${ms}ms` })
      .then(
        (reservation) => void stage.reservationsById.set(id, reservation),
        ({ decision, status, message }) => decision?.code ?? status ?? /settled/.exec(message)?.[0],
      );
    expect(await stage.resultOf(reserving), 'the refusal').toBe(expected);
  },
});

const settlesById = command('settle by id', {
  arguments: fc.tuple(ids, fc.oneof(cost, cost, fc.constant(0)), fc.boolean()),
  targets: ifQuota,
  needsQuiet: () => true,
  async run(_, [id, cost, prefersReservation], model, stage) {
    const expected = model.store.state === 'up' ? model.settleById(id, cost) : 503;
    const reservation = stage.reservationsById.get(id);
    if (reservation && prefersReservation && expected !== 503) {
      stage.reservationsById.delete(id);
      return stage.resultOf(reservation.settle(cost));
    }
    const settling = stage.limiter.settle('budget', CALLER, { cost, id });
    expect(await stage.resultOf(settling), 'whether it was the first').toBe(expected);
  },
});

// The world

const dies = command('another process dies', {
  arguments: cost,
  targets: (model) =>
    model.setup.store === 'faulty' && model.store.state === 'up' ? ifQuota(model) : [],
  needsQuiet: () => true,
  async run(quota, cost, model, stage) {
    const fits = !quota.refusalOf(cost, limitOf(model));
    if (fits) quota.strand(cost, Date.now());
    expect(await stage.reserveAndDie(cost), 'whether it was admitted').toBe(fits);
  },
});

const passes = command('pass', {
  arguments: fc.constantFrom(600, 1300, 1300, 10_000, 40_000, HOUR_MS),
  // A jump past a slot's lease is a stall, and probes would take thousands of timers to get through an hour.
  targets: ({ setup, store }, ms) => {
    const hasLeases = setup.store === 'faulty' && setup.limits.some(({ unit }) => unit === 'slots');
    return (ms > 10_000 && hasLeases) || (ms === HOUR_MS && store.state !== 'up') ? [] : once();
  },
  async run(_, ms, model, stage) {
    await stage.settle();
    model.pass(ms);
    if (ms === HOUR_MS) await stage.pass(1000);
    await stage.pass(ms);
  },
});

const goesDown = command('store goes down', {
  arguments: none,
  targets: ({ setup, store }) => (setup.store === 'faulty' && store.state === 'up' ? once() : []),
  async run(_target, _given, model, stage) {
    await compare(model, stage, false);
    model.store.goDown('down');
    await stage.goDown();
  },
});

const comesBack = command('store comes back', {
  arguments: none,
  targets: ({ store }) => (store.state === 'up' ? [] : once()),
  async run(_target, _given, model, stage) {
    await stage.settle();
    model.store.comeBack();
    stage.backend.state = 'up';
    expect(await stage.resultOf(stage.limiter.health())).toEqual({ up: true });
  },
});

const times = <T>(count: number, each: T): T[] => Array(count).fill(each);

export const COMMANDS = [
  ...times(3, arrive),
  ...times(6, guard),
  ...times(7, start),
  ...times(2, returns),
  ...times(3, throws),
  ...times(3, streams),
  ...times(4, emits),
  ...times(2, ends),
  ...times(2, extend),
  ...times(2, settles),
  ...times(2, passes),
  ...times(2, providerReplies),
  intercept,
  leave,
  callInCode,
  reservesById,
  settlesById,
  dies,
  overtakes,
  cancels,
  closesAgain,
  tracks,
  goesDown,
  comesBack,
];
