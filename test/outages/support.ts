import { setImmediate } from 'node:timers/promises';
import { NestFactory } from '@nestjs/core';
import {
  CustomStore,
  LimiterService,
  RateLimitModule,
  type RateLimitOptions,
} from 'nestjs-token-limiter';
import { onTestFinished, vi } from 'vitest';
import { FaultyBackend } from '../support/faulty-backend.js';

export const HOUR = 3_600_000;
export const DAY = 24 * HOUR;
export const START = 20_000 * DAY;
export const POLICY = { key: 'user', limit: 10, window: '1h' } as const;
export const UNAVAILABLE = { status: 503 };

/** The default `storeTimeout`, which is also the pause between two probes. */
export const TIMEOUT_MS = 500;

/** Lets the app run for as long as a few round trips take. */
export async function proceed() {
  for (let turn = 0; turn < 8; turn++) await setImmediate();
}

/** Fakes the timers until the test ends, and gives a clock that they do not move. */
export function stopTime() {
  vi.useFakeTimers({
    now: START,
    toFake: [
      'setTimeout',
      'clearTimeout',
      'setInterval',
      'clearInterval',
      'Date',
      'hrtime',
      'performance',
    ],
  });
  onTestFinished(() => void vi.useRealTimers());
  const clock = { now: START, read: () => clock.now };
  return clock;
}

/** Runs the timers for a while, and lets the app act on each step. */
export async function runTimers(ms: number, stepMs = TIMEOUT_MS / 10) {
  for (let passed = 0; passed < ms; passed += stepMs) {
    vi.advanceTimersByTime(stepMs);
    await proceed();
  }
}

/** Runs the timers for long. The first step lets an idle store stop watching for silence. */
export async function skip(ms: number) {
  const firstMs = TIMEOUT_MS / 10;
  await runTimers(firstMs);
  await runTimers(ms - firstMs, ms - firstMs);
}

/** One process. It is never closed unless the test does so, since all its timers are fake. */
export async function startProcess(options: RateLimitOptions) {
  const app = await NestFactory.createApplicationContext(RateLimitModule.forRoot(options), {
    logger: false,
    abortOnError: false,
  });
  const limiter = app.get(LimiterService);
  const lost: { policy: string; key: string; cost: number }[] = [];
  limiter.events$.subscribe((event) => event.type === 'correction-lost' && lost.push(event));
  return {
    limiter,
    lost,
    peek: (caller = 'ann') => limiter.peek('api', caller),
    consume: (caller = 'ann') => limiter.tryConsume('api', caller),
    /** Closes the app, and lets its patience with the store run out. */
    close: () => Promise.all([app.close(), proceed().then(() => runTimers(30_000, 5000))]),
    /** Runs a task once, just as the store is found to be back. */
    whenBack: (task: () => unknown) => {
      const once = limiter.events$.subscribe(({ type }) => {
        if (type !== 'store-up') return;
        once.unsubscribe();
        task();
      });
    },
  };
}

/** A process whose way to the store can fail, and another that sees what the store holds. */
export async function startPair(
  policies: RateLimitOptions['policies'] = {},
  more: RateLimitOptions = {},
) {
  const clock = stopTime();
  const [backend, sound] = [new FaultyBackend(), new FaultyBackend()];
  sound.records = backend.records;
  const options = { clock: clock.read, policies: { api: POLICY, ...policies }, ...more };
  const app = await startProcess({ ...options, store: new CustomStore(backend) });
  const other = (await startProcess({ ...options, store: new CustomStore(sound) })).limiter;
  return {
    ...app,
    backend,
    clock,
    other,
    /** Only a call that fails shows a process that its store is down. */
    goDown: async () => {
      backend.state = 'down';
      await app.limiter.usage('api', 'nobody').catch(() => {});
    },
    comeBack: async () => {
      backend.state = 'up';
      await runTimers(TIMEOUT_MS, TIMEOUT_MS);
    },
    stored: async (policy = 'api', caller = 'ann') => {
      await proceed();
      return (await other.usage(policy, caller))[0];
    },
  };
}
