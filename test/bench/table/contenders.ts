import type { Algorithm } from 'nestjs-token-limiter';
import { isKeyedByUser, type Serving } from '../apps/app.js';
import { contender, type Row } from '../harness/row.js';
import type { LimiterSetup } from '../limiters/subject.js';
import type { Traffic } from '../methods/throughput.js';

export const ALGORITHMS: Algorithm[] = ['fixed-window', 'token-bucket', 'sliding-window'];

export const LABELS: Record<LimiterSetup['limiter'], string> = {
  core: 'ours',
  service: 'ours',
  customers: 'ours',
  'express-rate-limit': "express-rate-limit's `MemoryStore`",
  limiter: '`limiter` buckets in a Map',
  flexible: 'rate-limiter-flexible',
  floor: 'the floor',
  version: 'ours',
};

export type Calling = Traffic & Omit<LimiterSetup, 'limiter'>;

/** A limiter that is called in code. */
export function called(limiter: LimiterSetup['limiter'], setup: Calling, detail?: string) {
  const label = detail ? `${LABELS[limiter]}, ${detail}` : LABELS[limiter];
  return contender(label, 'throughput', { limiter, ...setup });
}

type App = Omit<Serving, 'limiter' | 'scenario'>;

export const FASTIFY: App = { transport: 'http', variant: 'fastify', requests: 500 };

export const bareApp = (app: App, scenario: Serving['scenario'] = 'admitted') =>
  contender('the bare app', 'serving', { ...app, store: undefined, limiter: 'none', scenario });

/** The time that each limiter adds to the bare app. */
export function addedTime(name: string, app: App, scenario: Serving['scenario']): Row {
  // The throttler has none of these, so it only counts the request.
  const onlyCounts = ['reserve-settle', 'meter', 'before-routing'].includes(scenario);
  const peerScenario = onlyCounts ? 'admitted' : scenario;
  return {
    name,
    unit: 'time',
    ours: contender('ours', 'serving', { ...app, limiter: 'ours', scenario }),
    peers: [
      contender('@nestjs/throttler', 'serving', {
        ...app,
        limiter: 'throttler',
        scenario: peerScenario,
      }),
    ],
    baseline: bareApp(app, isKeyedByUser({ scenario }) ? scenario : 'admitted'),
    needs: app.store,
  };
}
