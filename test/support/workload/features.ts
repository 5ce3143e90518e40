/** What a workload may use, beyond limits on windows and the calls that every release has. */
export type Feature =
  // Of limits.
  | 'slots'
  | 'blocks'
  | 'dry runs'
  | 'global keys'
  | 'bucket bursts'
  | 'endless limits'
  | 'quotas'
  | 'alerts'
  | 'changing amounts'
  | 'changing zones'
  | 'changing anchors'
  // Of calls.
  | 'resets'
  | 'corrections'
  | 'bursts of calls'
  | 'clock steps back'
  /** Reservations under an id, which any process settles. */
  | 'work ids'
  /** A reservation is settled before anything else happens, at a cost above 0. */
  | 'prompt settles'
  // Of processes.
  | 'turns';

/** All that the first release can do, so this does not grow with the package. */
export const WINDOWS: Feature[] = [
  'slots',
  'blocks',
  'dry runs',
  'global keys',
  'changing amounts',
  'resets',
];

export const DISORDER: Feature[] = ['bursts of calls', 'clock steps back'];

const MONEY: Feature[] = [...WINDOWS, 'bucket bursts', 'endless limits', 'quotas', 'corrections'];

export const QUOTAS: Feature[] = [...MONEY, ...DISORDER, 'changing zones', 'changing anchors'];

/** A hold that has lapsed is back once the clock is, unless a write has dropped it meanwhile. */
export const WORK_IDS: Feature[] = [...without(QUOTAS, 'clock steps back'), 'work ids'];

/**
 * An alert has no fixed place in a burst, and a process asks for it only once in a period. So alerts
 * need calm: one call at a time, one calendar, one amount, and no reset or step back.
 */
export const ALERTS: Feature[] = [...without(MONEY, 'changing amounts', 'resets'), 'alerts'];

export function without(features: Feature[], ...unwanted: Feature[]) {
  return features.filter((feature) => !unwanted.includes(feature));
}

/** A Cluster charges different keys separately, which leaves traces that one step does not. */
export function suitedTo(server: string, features: Feature[]) {
  return server === 'Cluster' ? without(features, 'global keys') : features;
}
