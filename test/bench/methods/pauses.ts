import { ok } from 'node:assert/strict';
import { createHook, executionAsyncResource } from 'node:async_hooks';
import { setTimeout as sleep } from 'node:timers/promises';
import { type Algorithm, createLimiter, type Limiter } from 'nestjs-token-limiter/core';
import type { Round } from '../harness/row.js';
import { KEYS } from '../keys.js';
import { memoryInUse } from './memory-in-use.js';
import { PauseLog } from './pause-log.js';

const MAX_KEYS = 1_000_000;
const KEYS_PAST_THE_BOUND = 600_000;
const LIMIT = 5;
const WINDOW_MS = 60_000;

/** Long enough for a sweep to begin and end, since reading the memory forces a collection. */
const SWEEP_WAIT_MS = 4000;

function addKeys(limiter: Limiter, from: number, to: number) {
  const log = new PauseLog();
  for (let index = from; index < to; index++) {
    const key = KEYS.ipv4(index);
    const began = performance.now();
    const isAdmitted = limiter.allow(key, 0);
    log.add(began, performance.now());
    ok(isAdmitted, 'A new key was refused');
  }
  return log.close();
}

/** Keys are freed from timers, so this times every timer until the memory has been given back. */
async function watchSweep(bytesWhenFreed: number) {
  const log = new PauseLog();
  let timer = { id: -1, began: 0 };
  const hook = createHook({
    before(id) {
      if (executionAsyncResource().constructor.name === 'Timeout')
        timer = { id, began: performance.now() };
    },
    after(id) {
      if (id === timer.id) log.add(timer.began, performance.now());
    },
  }).enable();
  const deadline = performance.now() + WINDOW_MS;
  do {
    ok(performance.now() < deadline, 'Idle keys were not freed');
    await sleep(SWEEP_WAIT_MS);
  } while ((await memoryInUse()) > bytesWhenFreed);
  hook.disable();
  return log.close();
}

/** The longest pauses while a limiter grows to its bound, evicts at it, and frees every key. */
export function start({ algorithm }: { algorithm: Algorithm }): Round {
  return async () => {
    const empty = await memoryInUse();
    const limiter = createLimiter(algorithm, LIMIT, WINDOW_MS);
    limiter.allow('spent', 0, LIMIT);
    const growing = await addKeys(limiter, 1, MAX_KEYS);
    const evicting = await addKeys(limiter, MAX_KEYS, MAX_KEYS + KEYS_PAST_THE_BOUND);
    ok(!limiter.allow('spent', 0), 'A key at its limit was evicted');
    ok(
      limiter.tryConsume(KEYS.ipv4(1), 0, 0).remaining === LIMIT,
      'The oldest key was not evicted',
    );
    const full = await memoryInUse();

    // At this time every key is idle.
    limiter.allow('late', 3 * WINDOW_MS, LIMIT);
    const freeing = await watchSweep(empty + (full - empty) / 20);
    ok(freeing.own > 0, 'The sweep was not seen');
    ok(!limiter.allow('late', 3 * WINDOW_MS), 'A key in use was freed');
    return {
      growing: growing.own,
      evicting: evicting.own,
      freeing: freeing.own,
      collector: Math.max(growing.collector, evicting.collector, freeing.collector),
    };
  };
}
