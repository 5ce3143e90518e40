import fc from 'fast-check';
import { ALGORITHMS, seededRandom } from '../model.js';
import type { Feature } from './features.js';
import { ANY_SCALE, CALENDAR_SCALE, HOUR_MS, often, type Scale } from './scales.js';

/** Workloads as plain data. A seed fixes every choice. */

/** How many scenarios a test plays. Raise it for a longer search. */
export const SCENARIOS = Number(process.env.STORE_SCENARIOS ?? 20);

const ZONES = ['UTC', 'Etc/GMT+12', 'Etc/GMT-14', 'America/Havana', 'Asia/Kathmandu'];
const PERIODS = ['day', 'day', 'week', 'month'] as const;
const KINDS = [...ALGORITHMS, ...PERIODS, 'lifetime'] as const;

export const isPeriod = (kind: string): kind is (typeof PERIODS)[number] =>
  PERIODS.some((period) => period === kind);

/** How often each verb is drawn. The first have a fixed place among the calls of one turn. */
const BURST_VERBS = {
  tryConsume: 7,
  consume: 3,
  reserve: 15,
  settle: 13,
  cancel: 5,
  peek: 3,
  resize: 1,
};
/** These start a few promise jobs after the call, so they are only ever made alone. */
const LONE_VERBS = {
  extend: 6,
  block: 1,
  reset: 2,
  refund: 9,
  recordUsage: 6,
  hold: 15,
  finish: 6,
};

export type Verb = keyof typeof BURST_VERBS | keyof typeof LONE_VERBS;
type Drawn<T> = T extends fc.Arbitrary<infer Value> ? Value : never;
export type Call = Drawn<ReturnType<typeof calls>>;
export type Step = Drawn<ReturnType<typeof steps>>;
export type Scenario = Drawn<ReturnType<typeof scenarios>>;

const oneIn = (times: number) => fc.nat(times - 1).map((value) => value === 0);
const maybe = <T>(arbitrary: fc.Arbitrary<T>, times: number) =>
  fc.oneof(often(1, arbitrary), often(times - 1, fc.constant(undefined)));
const hours = (min: number, max: number) =>
  fc.integer({ min, max }).map((count) => count * HOUR_MS);
const onlyWith = <T>(features: Feature[], feature: Feature, arbitrary: fc.Arbitrary<T>) =>
  features.includes(feature) ? arbitrary : fc.constant(undefined);

function calls(weights: Partial<Record<Verb, number>>, scale: Scale, features: Feature[] = []) {
  const verbs = Object.entries(weights).flatMap(([verb, weight]) => Array(weight).fill(verb));
  return fc.record({
    verb: fc.constantFrom<Verb>(...verbs),
    /** The player takes it modulo however many callers it has. */
    caller: fc.nat(999),
    cost: scale.cost,
    blockMs: scale.blockMs,
    /** Decides what only the player knows, such as which of the open reservations is meant. */
    pick: fc.nat(999),
    /** Few, so that they repeat. */
    id: onlyWith(features, 'corrections', fc.constantFrom('a', 'b', 'c', undefined)),
    chargedMsAgo: onlyWith(features, 'corrections', maybe(hours(0, 60), 2)),
    /** A reset leaves a quota alone unless it names it. */
    only: onlyWith(features, 'quotas', maybe(fc.constant(['limit-0']), 2)),
  });
}

function steps(scale: Scale, features: Feature[]) {
  const inBurst = { ...BURST_VERBS };
  if (!features.includes('changing amounts')) inBurst.resize = 0;
  const weights = { ...inBurst, ...LONE_VERBS };
  if (features.includes('prompt settles')) inBurst.reserve = 0;
  if (!features.includes('work ids')) weights.hold = weights.finish = 0;
  if (!features.includes('resets')) weights.reset = 0;
  if (!features.includes('corrections')) weights.refund = weights.recordUsage = 0;
  const lone = fc.tuple(calls(weights, scale, features));
  const lengths = { minLength: 2, maxLength: scale.longestBurst, size: 'max' } as const;
  const burst = fc.array(calls(inBurst, scale), lengths);
  const back = scale.backMs.map((ms) => -ms);
  const anchor = fc.record({ fromNowMs: maybe(hours(-20, 9), 2) });
  return fc.record({
    moveMs: features.includes('clock steps back')
      ? fc.oneof(often(7, scale.forwardMs), often(1, back))
      : scale.forwardMs,
    newZone: onlyWith(features, 'changing zones', maybe(fc.constantFrom(...ZONES), 6)),
    newAnchor: onlyWith(features, 'changing anchors', maybe(anchor, 20)),
    passesTurn: onlyWith(features, 'turns', oneIn(2)),
    /** Made in one turn of the event loop. */
    calls: features.includes('bursts of calls') ? fc.oneof(often(11, lone), often(1, burst)) : lone,
  });
}

function scenarios(scale: Scale, features: Feature[], serial: number) {
  const limitOf = (kinds: readonly (typeof KINDS)[number][]) =>
    fc.record({
      kind: fc.constantFrom(...kinds),
      size: scale.limit,
      blocks: onlyWith(features, 'blocks', oneIn(4)),
      dryRun: onlyWith(features, 'dry runs', oneIn(5)),
      isGlobal: onlyWith(features, 'global keys', oneIn(5)),
      isEndless: onlyWith(features, 'endless limits', oneIn(8)),
      burst: onlyWith(features, 'bucket bursts', fc.constant(250)),
    });
  const kinds = features.includes('quotas') ? KINDS : ALGORITHMS;
  // The first limit goes through the kinds in order, so that a few scenarios have them all.
  const certain = [limitOf([kinds[serial % kinds.length]])];
  if (features.includes('alerts') || features.includes('work ids'))
    certain.push(limitOf(PERIODS).filter((one) => !one.isEndless));
  const more = fc.array(limitOf(kinds), { maxLength: 3 - certain.length });
  return fc.record({
    features: fc.constant(features),
    start: fc.constant(scale.start),
    peekCost: fc.constant(Math.ceil(scale.amount / 2)),
    limits: fc.tuple(fc.tuple(...certain), more).map((lists) => lists.flat()),
    slots: onlyWith(features, 'slots', maybe(fc.integer({ min: 1, max: 6 }), 2)),
    timeZone: fc.constantFrom(...ZONES),
    anchorFromStartMs: maybe(hours(-1000, 100), 2),
    steps: fc.array(steps(scale, features), { minLength: scale.steps, maxLength: scale.steps }),
  });
}

const sample = <T>(arbitrary: fc.Arbitrary<T>, seed: number, numRuns: number) =>
  fc.sample(arbitrary, { seed, numRuns, unbiased: true });

/** Scenarios that take their features from each of the lists in turn. */
export function generateScenarios(seed: number, count: number, ...featureLists: Feature[][]) {
  return sample(fc.integer(), seed, count).map((ownSeed, index) => {
    const features = featureLists[index % featureLists.length];
    const scales = features.includes('quotas') ? fc.constant(CALENDAR_SCALE) : ANY_SCALE;
    const arbitrary = scales.chain((scale) => scenarios(scale, features, seed + index));
    return sample(arbitrary, ownSeed, 1)[0];
  });
}

/** Calls without end, for a player that has its own limits and runs on the real clock. */
export function callStream(seed: number, weights: Partial<Record<Verb, number>>) {
  const arbitrary = calls(weights, CALENDAR_SCALE);
  const nextSeed = seededRandom(seed);
  let batch: Call[] = [];
  return () => {
    if (batch.length === 0) batch = sample(arbitrary, nextSeed(2 ** 31), 20);
    return batch.pop()!;
  };
}
