import { setImmediate } from 'node:timers/promises';
import { type INestApplication, Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import type { Scheduler } from 'fast-check';
import {
  type ChargeEvent,
  CustomStore,
  type Limit,
  LimiterService,
  MemoryStore,
  type RateLimitEvent,
  RateLimitModule,
  type RateLimitOptions,
  type Reservation,
} from 'nestjs-token-limiter';
import { expect, vi } from 'vitest';
import { FaultyBackend } from '../support/faulty-backend.js';
import { InMemoryTransport, post } from '../support/no-socket.js';
import type { Setup } from './model.js';
import type { Job } from './model-request.js';
import type { LimitSpec } from './model-store.js';
import { newControllers, POLICIES, Strings, strings } from './routes.js';

/** A real app with routes and message handlers, on fake timers and with no socket. */

export const CALLER = { user: { id: 'ann' } };

/** The turns of the event loop in which a request or a batch gets as far as it can. */
const TURNS = 3;

const QUIET = { logger: false, abortOnError: false } as const;

function limitOf({ unit, limit, count, denies, alertAt }: LimitSpec): Limit {
  if (unit === 'slots') return { key: 'user', concurrency: limit, maxHold: '100d' };
  // A limit by `'user'` is never early.
  const key = () => 'ann';
  const common = { key, unit, limit, count, onStoreError: denies ? 'deny' : 'local' } as const;
  return alertAt ? { ...common, period: 'year', alertAt } : { ...common, window: '100d' };
}

function moduleOf(options: RateLimitOptions, more = {}) {
  @Module({ imports: [RateLimitModule.forRoot(options)], ...more })
  class Root {}
  return Root;
}

export class Stage {
  readonly backend = new FaultyBackend();
  readonly charges: ChargeEvent[] = [];
  readonly ledger = new Map<string, object>();
  readonly events: RateLimitEvent[] = [];
  readonly requests: (Strings & { leave(): void })[] = [];
  readonly reservations: Reservation[] = [];
  /** By id, the latest that has not been settled through. */
  readonly reservationsById = new Map<string, Reservation>();
  /** What calls that nobody waited for have answered, and what they should have. */
  readonly answers: { found: unknown; expected: unknown }[] = [];
  /** How many async `actual`s have not answered. */
  pricing = 0;
  /** How many other apps have come and gone. Each leaves a watchdog on its way out. */
  deaths = 0;
  limiter!: LimiterService;

  private app!: INestApplication;
  private readonly transport = new InMemoryTransport();
  private readonly options: RateLimitOptions;

  constructor(
    private readonly setup: Setup,
    private readonly scheduler: Scheduler,
  ) {
    const limitsOf = (policy: string) => setup.limits.filter(({ name }) => name === policy);
    this.options = {
      store: setup.store === 'memory' ? new MemoryStore() : new CustomStore(this.backend),
      clock: () => Date.now(),
      // A jump of the clock must not pass for silence.
      storeTimeout: '1h',
      policies: Object.fromEntries(POLICIES.map((name) => [name, limitsOf(name).map(limitOf)])),
      ...(setup.hasSkip && { skip: ({ user }) => user?.isExempt }),
    };
  }

  async start() {
    strings.clear();
    const controllers = newControllers();
    this.app = await NestFactory.create(moduleOf(this.options, { controllers }), QUIET);
    this.app.connectMicroservice({ strategy: this.transport }, { inheritAppConfig: true });
    await this.app.init();
    await this.app.startAllMicroservices();
    this.limiter = this.app.get(LimiterService);
    this.limiter.events$.subscribe((event) => this.events.push(event));
    if (this.setup.subscribes) this.limiter.charges$.subscribe((each) => this.charges.push(each));
    this.backend.travel = () => this.scheduler.schedule(Promise.resolve(), 'the store');
  }

  arrive(job: Job) {
    const later = async (price: () => unknown) => {
      this.pricing++;
      await this.scheduler.schedule(Promise.resolve(), 'a price');
      this.pricing--;
      return price();
    };
    const id = strings.size;
    const request = Object.assign(new Strings(job, later), { leave: () => connection.destroy() });
    strings.set(id, request);
    this.requests.push(request);
    const connection =
      job.via === 'http'
        ? post(this.app, job.route, { id })
        : this.transport.post(job.route, { id });
  }

  /** Lets the app run, while what the scheduler holds stays on its way. */
  async proceed() {
    for (let turn = 0; turn < TURNS; turn++) await setImmediate();
  }

  /** Lets the app run until nothing is on its way. */
  async settle() {
    for (await this.proceed(); this.scheduler.count() > 0; await this.proceed()) {
      await this.scheduler.waitIdle();
    }
  }

  /** Gives the result of a call in code, or the status of its error. */
  async resultOf<T>(call: Promise<T>) {
    const result = call.catch((error): number => error.status ?? Promise.reject(error));
    await this.settle();
    return result;
  }

  expectLater(answer: Promise<unknown>, expected: unknown) {
    const entry = { found: 'no answer' as unknown, expected };
    this.answers.push(entry);
    void answer.then((found) => (entry.found = found));
  }

  async pass(ms: number) {
    vi.advanceTimersByTime(ms);
    await this.settle();
  }

  /** Only a call that fails shows the app that its store is down. */
  async goDown() {
    this.backend.state = 'down';
    await this.resultOf(this.limiter.usage(POLICIES, CALLER));
  }

  async close() {
    let isClosed = false;
    const closing = this.app.close().finally(() => (isClosed = true));
    await this.settle();
    // Closing waits for a store that is down, until its patience ends.
    for (let turn = 0; !isClosed; turn++) {
      expect(turn, 'turns that closing takes').toBeLessThan(50);
      await (this.backend.state === 'up' ? this.settle() : this.pass(3e7));
    }
    await closing;
  }

  /** Another process reserves, and is never heard of again. Gives whether it was admitted. */
  async reserveAndDie(cost: number) {
    const backend = Object.assign(new FaultyBackend(), { records: this.backend.records });
    const options = { ...this.options, store: new CustomStore(backend) };
    const app = await NestFactory.createApplicationContext(moduleOf(options), QUIET);
    const reserving = app.get(LimiterService).reserve('budget', CALLER, { cost });
    const isAdmitted = await reserving.then(Boolean, () => false);
    backend.records = new Map();
    this.deaths++;
    await app.close();
    return isAdmitted;
  }

  /** What another process finds in the store. */
  async usageAfterClosing() {
    Object.assign(this.backend, { state: 'up', travel: () => {} });
    const app = await NestFactory.createApplicationContext(moduleOf(this.options), QUIET);
    const usage = await app.get(LimiterService).usage(POLICIES, CALLER);
    await app.close();
    return usage;
  }
}
