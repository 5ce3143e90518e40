import { underLoad } from './load.js';
import { type Contender, contendersOf, type Group, idOf, type Row, type Sample } from './row.js';
import { Runner } from './runner.js';

/** The samples of each contender, by its id, in the order of the rounds. */
export type Results = Map<string, Sample[]>;

/** Neighbouring rows that share a contender are measured together. */
export function heatsOf(rows: Row[]): Row[][] {
  const heats: Row[][] = [];
  for (const row of rows) {
    const running = heats.at(-1)?.flatMap(contendersOf).map(idOf) ?? [];
    if (!contendersOf(row).some((contender) => running.includes(idOf(contender)))) heats.push([]);
    heats.at(-1)!.push(row);
  }
  return heats;
}

export async function runHeat(
  contenders: Contender[],
  group: Group,
  isProfiled: boolean,
): Promise<Results> {
  const results: Results = new Map();
  for (let left = isProfiled ? 1 : (group.starts ?? 1); left > 0; left--) {
    for (const [id, samples] of await runRounds(contenders, group, isProfiled)) {
      results.set(id, [...(results.get(id) ?? []), ...samples]);
    }
  }
  return results;
}

/** Starts a process for each contender, and lets them take turns, one at a time. */
async function runRounds(
  contenders: Contender[],
  { warmUps, rounds, turns: turnsPerRound = 1 }: Group,
  isProfiled: boolean,
): Promise<Results> {
  const distinct = new Map(contenders.map((contender) => [idOf(contender), contender]));
  const runners = [...distinct.values()].map((contender) => new Runner(contender, isProfiled));
  try {
    const entrants = await Promise.all(
      runners.map(async (runner) => {
        await runner.ready;
        const turns =
          runner.contender.method === 'serving'
            ? await underLoad(runner)
            : { round: () => runner.ask(), finish: undefined };
        return { id: idOf(runner.contender), samples: [] as Sample[], ...turns };
      }),
    );
    for (let round = -warmUps; round < rounds; round++) {
      const means = new Map(entrants.map((entrant) => [entrant, {} as Sample]));
      for (let turn = 0; turn < turnsPerRound; turn++) {
        for (const entrant of entrants) {
          const mean = means.get(entrant)!;
          for (const [metric, value] of Object.entries(await entrant.round())) {
            mean[metric] = (mean[metric] ?? 0) + value / turnsPerRound;
          }
        }
        // Nobody always goes first.
        entrants.push(...entrants.splice(0, 1));
      }
      if (round >= 0) means.forEach((mean, { samples }) => samples.push(mean));
    }
    for (const entrant of entrants) await entrant.finish?.();
    return new Map(entrants.map(({ id, samples }) => [id, samples]));
  } finally {
    await Promise.all(runners.map((runner) => runner.stop()));
  }
}
