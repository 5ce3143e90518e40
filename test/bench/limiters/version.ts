import { equal } from 'node:assert/strict';
import * as current from 'nestjs-token-limiter';
import { loadRelease } from '../../support/released-package.mjs';
import { isAdmitted, startModule } from './start-service.js';
import { type LimiterSetup, LLM_CALL, type Subject } from './subject.js';

/** This code or a release, on one quota or one sliding window. */
export async function open(setup: LimiterSetup): Promise<Subject> {
  const { commit, isQuota, work, store, space } = setup;
  const span = isQuota ? ({ period: 'month' } as const) : { window: '1h' };
  const { service } = await startModule(
    store ?? 'memory',
    { policies: { api: { key: 'user', limit: 1e14, ...span } } },
    space,
    commit ? await loadRelease({ commit }) : current,
  );
  const { estimate, actual } = LLM_CALL;
  const calls = new Map<string, number>();
  let lastKey = '';
  return {
    async call(key) {
      calls.set((lastKey = key), (calls.get(key) ?? 0) + 1);
      if (work !== 'reserve-settle') return service.tryConsume('api', key, { cost: actual });
      const reservation = await service.reserve('api', key, { cost: estimate });
      await reservation.settle(actual);
      return reservation.decision;
    },
    isAdmitted,
    async audit() {
      equal((await service.usage('api', lastKey))[0].used, calls.get(lastKey)! * actual);
    },
  };
}
