import { Ranking, rankOf } from './ranking.js';
import type { TallyTable } from './tally-table.js';

/** Keys surveyed for each new key. The first survey has to end before the last eighth fills. */
const FIRST_SURVEY_PACE = 16;
const SURVEY_PACE = 2;

/**
 * Chooses which keys a full keyspace forgets: those that have used the smallest share.
 *
 * Shares fall with time, so a survey ranks all keys over and over, a few for each new key. A rank
 * that has risen since is corrected when the key's turn comes.
 */
export class Evictor {
  private current: Ranking | undefined;
  private next = new Ranking();
  private survey: Iterator<[TallyTable, string]>;
  private newcomers: [TallyTable, string][] = [];

  constructor(private readonly tables: Map<string, TallyTable>) {
    this.survey = this.allKeys();
  }

  /** A new key is safe until the next `admitNewcomers`, so that it can start to count. */
  noteNewcomer(table: TallyTable, key: string): void {
    this.newcomers.push([table, key]);
  }

  /** Does the share of the survey that the newcomers pay for. That also frees expired keys. */
  keepPace(now: number): void {
    const pace = this.current ? SURVEY_PACE : FIRST_SURVEY_PACE;
    for (let steps = this.newcomers.length * pace; steps > 0; steps--) this.surveyOne(now);
  }

  /** Returns false if only newcomers are left. */
  evictOne(now: number): boolean {
    while (!this.current) this.surveyOne(now);
    for (let lowest; (lowest = this.current.takeLowest());) {
      const { table, key } = lowest;
      if (this.isNewcomer(table, key) || !table.find(key)) continue;
      const rank = rankOf(table.tally, now);
      if (rank <= lowest.rank) {
        table.remove();
        return true;
      }
      this.current.add(table, key, rank);
    }
    return false;
  }

  admitNewcomers(now: number): void {
    for (const [table, key] of this.newcomers) {
      if (!table.find(key)) continue;
      const rank = rankOf(table.tally, now);
      this.current?.add(table, key, rank);
      this.next.add(table, key, rank);
    }
    this.newcomers = [];
  }

  private isNewcomer(table: TallyTable, key: string): boolean {
    return this.newcomers.some((newcomer) => newcomer[0] === table && newcomer[1] === key);
  }

  private surveyOne(now: number): void {
    const step = this.survey.next();
    if (step.done) {
      this.current = this.next;
      this.next = new Ranking();
      this.survey = this.allKeys();
      return;
    }
    const [table, key] = step.value;
    if (table.tally.expiresAt <= now) table.remove();
    else this.next.add(table, key, rankOf(table.tally, now));
  }

  private *allKeys(): Generator<[TallyTable, string], void> {
    for (const table of this.tables.values()) {
      for (const key of table.visit()) yield [table, key];
    }
  }
}
