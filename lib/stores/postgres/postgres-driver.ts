import type { Call, Delivery, Driver } from '../shared/driver.js';
import type { Verdict } from '../store.js';
import { RowSweeper } from './row-sweeper.js';
import { type Pool, Session, sqlStateOf } from './session.js';
import type { Statements } from './statements.js';
import { Transaction } from './transaction.js';

const UNDEFINED_TABLE = '42P01';
const LOCK_NOT_AVAILABLE = '55P03';
const IDLE_IN_TRANSACTION = '25P03';

/** A process that stalls for this many times `storeTimeout` loses its locks to the others. */
const IDLE_TIMEOUTS = 4;

/** Runs each batch as one transaction of two round trips: lock and read, then write and commit. */
export class PostgresDriver implements Driver {
  readonly maxBatchClaims = 64;
  /** Transactions on one key take turns, so only larger ones keep up with a flood on it. */
  readonly maxWaitingBatchClaims = 1024;
  /** Leaves most of a default pool of 10 to the app. */
  readonly maxBatchesInFlight = 4;

  /** By key, the last batch that was sent with it. */
  private readonly lastBatches = new Map<string, Promise<unknown>>();
  private readonly sweeper: RowSweeper;

  constructor(
    private readonly pool: Pool,
    private readonly statements: Statements,
    private readonly timeoutMs: number,
  ) {
    this.sweeper = new RowSweeper(pool, statements);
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
    const { lastBatches } = this;
    const names = [...new Set(calls.flatMap((call) => call.names))];
    const earlier = new Set(names.flatMap((name) => lastBatches.get(name) ?? []));
    const run = (): Promise<Verdict[][]> => this.runUntilCommitted(calls, names, delivery);
    const batch = earlier.size > 0 ? Promise.allSettled(earlier).then(run) : run();
    for (const name of names) lastBatches.set(name, batch);
    try {
      return await batch;
    } finally {
      for (const name of names) if (lastBatches.get(name) === batch) lastBatches.delete(name);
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
    while (!delivery.isAbandoned) {
      try {
        const verdicts = await Session.use(this.pool, delivery, (session) =>
          this.transact(session, new Transaction(calls, delivery.now), names),
        );
        if (verdicts) return verdicts;
      } catch (error) {
        if (sqlStateOf(error) !== IDLE_IN_TRANSACTION) throw error;
      }
    }
    throw new Error('the batch was abandoned');
  }

  /** Gives no verdicts if the transaction has to start over. */
  private async transact(
    session: Session,
    transaction: Transaction,
    names: string[],
  ): Promise<Verdict[][] | undefined> {
    const { statements, timeoutMs } = this;
    try {
      // Waiting for a lock in short spells shows that the server is busy, and not silent.
      const lockWaitMs = Math.ceil(timeoutMs / 2);
      const opening = statements.lockAndRead(
        names,
        transaction.hasPages,
        lockWaitMs,
        timeoutMs * IDLE_TIMEOUTS,
      );
      transaction.addRows(await session.query(opening));
      for (;;) {
        const progress = transaction.decide();
        if ('verdicts' in progress) {
          await session.query(statements.writeAndCommit(progress.changes));
          this.sweeper.noteUse(progress.longestLifeMs);
          return progress.verdicts;
        }
        transaction.addRows(await session.query(statements.readPages(progress.missing)));
      }
    } catch (error) {
      const state = sqlStateOf(error);
      if (state !== LOCK_NOT_AVAILABLE && state !== UNDEFINED_TABLE) throw error;
      await session.query('ROLLBACK');
      if (state === UNDEFINED_TABLE) await session.query(statements.createTable());
      return undefined;
    }
  }
}
