import type { Call, Delivery, Driver } from '../shared/driver.js';
import type { Verdict } from '../store.js';
import { Guesser } from './guesser.js';
import { RowSweeper } from './row-sweeper.js';
import { type Pool, Session, sqlStateOf } from './session.js';
import type { Statements } from './statements.js';
import { type Decided, Transaction } from './transaction.js';

const UNDEFINED_TABLE = '42P01';
const LOCK_NOT_AVAILABLE = '55P03';
const IDLE_IN_TRANSACTION = '25P03';
const SERIALIZATION_FAILURE = '40001';

/** The errors after which a batch starts over on the same server. */
const PASSING: unknown[] = [UNDEFINED_TABLE, LOCK_NOT_AVAILABLE, SERIALIZATION_FAILURE];

/** A process that stalls for this many times `storeTimeout` loses its locks to the others. */
const IDLE_TIMEOUTS = 4;

interface SentBatch {
  names: Set<string>;
  answer: Promise<Verdict[][]>;
}

/**
 * Runs a batch as one transaction of two round trips: lock and read, then write and commit. A small
 * batch is first tried in one, as a guess that the server checks.
 */
export class PostgresDriver implements Driver {
  readonly maxBatchKeys = 32;
  /** Transactions on one key take turns, so only larger ones keep up with a flood on it. */
  readonly maxBatchClaims = 1024;
  /** Leaves most of a default pool of 10 to the app. */
  readonly maxBatchesInFlight = 4;

  private unfinished: SentBatch[] = [];
  private readonly guesser = new Guesser();
  private readonly sweeper: RowSweeper;
  /** Waiting for a lock in short spells shows that the server is busy, and not silent. */
  private readonly lockWaitMs: number;

  constructor(
    private readonly pool: Pool,
    private readonly statements: Statements,
    private readonly timeoutMs: number,
  ) {
    this.sweeper = new RowSweeper(pool, statements);
    this.lockWaitMs = Math.ceil(timeoutMs / 2);
  }

  spell(name: string): string {
    return name;
  }

  partitionOf(): string {
    return '';
  }

  nodeOf(): string {
    return 'PostgreSQL';
  }

  /** Batches use different connections, so one waits for the earlier ones that share a key. */
  async send(calls: readonly Call[], delivery: Delivery): Promise<Verdict[][]> {
    const distinct = new Set<string>();
    for (const call of calls) for (const name of call.names) distinct.add(name);
    const names = [...distinct];
    const earlier = this.unfinished
      .filter((batch) => names.some((name) => batch.names.has(name)))
      .map(({ answer }) => answer);
    const run = (): Promise<Verdict[][]> => this.runUntilCommitted(calls, names, delivery);
    const answer = earlier.length > 0 ? Promise.allSettled(earlier).then(run) : run();
    this.unfinished.push({ names: distinct, answer });
    try {
      return await answer;
    } finally {
      this.unfinished = this.unfinished.filter((batch) => batch.answer !== answer);
    }
  }

  obstacles(): string[] {
    return this.pool.waitingCount > 0 ? ['every connection of the pool is in use'] : [];
  }

  close(): void {
    this.sweeper.stop();
  }

  /** Tries again only after errors by which the server says that nothing was committed. */
  private async runUntilCommitted(
    calls: readonly Call[],
    names: string[],
    delivery: Delivery,
  ): Promise<Verdict[][]> {
    for (let isFirst = true; !delivery.isAbandoned; isFirst = false) {
      try {
        const verdicts = await Session.use(this.pool, delivery, (session) =>
          this.attempt(session, calls, delivery.now, names, isFirst),
        );
        if (verdicts) return verdicts;
      } catch (error) {
        if (sqlStateOf(error) !== IDLE_IN_TRANSACTION) throw error;
      }
    }
    throw new Error('the batch was abandoned');
  }

  /** Gives no verdicts if the batch has to start over. */
  private async attempt(
    session: Session,
    calls: readonly Call[],
    now: number | undefined,
    names: string[],
    mayGuess: boolean,
  ): Promise<Verdict[][] | undefined> {
    try {
      const guessed = mayGuess ? await this.tryGuess(session, calls, now, names) : undefined;
      return guessed ?? (await this.transact(session, new Transaction(calls, now), names));
    } catch (error) {
      const state = sqlStateOf(error);
      if (!PASSING.includes(state)) throw error;
      await session.query('ROLLBACK');
      if (state === UNDEFINED_TABLE) await session.query(this.statements.createTable());
      return undefined;
    }
  }

  /** Gives no verdicts, and has changed nothing, if there is no guess or it was wrong. */
  private async tryGuess(
    session: Session,
    calls: readonly Call[],
    now: number | undefined,
    names: string[],
  ): Promise<Verdict[][] | undefined> {
    const guess = this.guesser.guess(calls, now, names);
    if (!guess) return undefined;
    const { rows } = guess.changes;
    const sql = this.statements.writeIf(guess.assumptions, rows, this.lockWaitMs);
    const wasRight = (await session.query(sql)).rowCount === (rows.length || names.length);
    this.guesser.noteGuess(wasRight);
    return wasRight ? this.conclude(guess.transaction, guess) : undefined;
  }

  private async transact(
    session: Session,
    transaction: Transaction,
    names: string[],
  ): Promise<Verdict[][]> {
    const { statements } = this;
    const sentAt = performance.now();
    const idleMs = this.timeoutMs * IDLE_TIMEOUTS;
    const opening = statements.lockAndRead(names, transaction.hasPages, this.lockWaitMs, idleMs);
    transaction.addRows(await session.query(opening));
    this.guesser.noteOpening(transaction, sentAt);
    for (;;) {
      const progress = transaction.decide();
      if ('verdicts' in progress) {
        await session.query(statements.writeAndCommit(progress.changes));
        return this.conclude(transaction, progress);
      }
      transaction.addRows(await session.query(statements.readPages(progress.missing)));
    }
  }

  private conclude(
    transaction: Transaction,
    { verdicts, changes, longestLifeMs }: Decided,
  ): Verdict[][] {
    this.guesser.noteCommit(transaction, changes);
    this.sweeper.noteUse(longestLifeMs);
    return verdicts;
  }
}
