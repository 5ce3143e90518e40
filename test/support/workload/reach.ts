import { callerOf, type Moment } from './play.js';

/** Counts what the process with a turn ran into. Stores that agree on nothing much prove nothing. */
export function reachOf(played: Moment[][], turn = 0) {
  const reach = { admitted: 0, refusedByQuota: 0, alerts: 0, ownIds: 0, othersIds: 0 };
  for (const moments of played) {
    const firstTurns = new Map<string, number>();
    for (const moment of moments) {
      const { answers, alerts } = moment.seen;
      // A correction is always alone in its step, and answers false if its id has been used.
      const [call] = moment.calls;
      const correction = `${call.verb} ${callerOf(call)} ${call.id}`;
      if (answers[0] === true) firstTurns.set(correction, moment.turn);
      if (moment.turn !== turn) continue;
      if (answers[0] === false && firstTurns.get(correction) === turn) reach.ownIds++;
      if (answers[0] === false && firstTurns.get(correction) === 1 - turn) reach.othersIds++;
      reach.admitted += answers.filter((answer: any) => answer?.allowed).length;
      reach.refusedByQuota += answers.filter((one: any) => one?.code === 'QUOTA_EXHAUSTED').length;
      reach.alerts += alerts.length;
    }
  }
  return reach;
}
