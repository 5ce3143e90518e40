import type { Delivery } from '../shared/driver.js';

export interface QueryResult {
  rows: { text?: string }[];
  rowCount: number | null;
}

/** What is used of a client from a `pg` pool. */
interface PoolClient {
  query(sql: string): Promise<QueryResult | QueryResult[]>;
  release(destroy?: boolean): void;
  on(event: 'error', listener: (error: Error) => void): unknown;
  off(event: 'error', listener: (error: Error) => void): unknown;
}

/** What is used of a `pg` pool. */
export interface Pool {
  readonly waitingCount: number;
  connect(): Promise<PoolClient>;
  query(sql: string): Promise<QueryResult>;
  on(event: 'error', listener: (error: Error) => void): unknown;
}

export function sqlStateOf(error: unknown): unknown {
  return (error as { code?: unknown } | undefined)?.code;
}

/** One client, borrowed from the pool for one batch. */
export class Session {
  /** What ended the connection while no query was running. */
  private lostBy: Error | undefined;
  private isReleased = false;

  private constructor(
    private readonly client: PoolClient,
    private readonly delivery: Delivery,
  ) {
    client.on('error', this.noteLoss);
    // Closing the connection rolls back, which frees the locks.
    delivery.onAbandon = () => this.release(true);
  }

  /** A client that fails is not given back to the pool, since it may be inside a transaction. */
  static async use<T>(
    pool: Pool,
    delivery: Delivery,
    work: (session: Session) => Promise<T>,
  ): Promise<T> {
    const session = new Session(await pool.connect(), delivery);
    try {
      if (delivery.isAbandoned) session.release(false);
      const result = await work(session);
      session.release(false);
      return result;
    } finally {
      session.release(true);
    }
  }

  /** Gives the result of the last statement. */
  async query(sql: string): Promise<QueryResult> {
    if (this.isReleased) throw new Error('the batch was abandoned');
    try {
      const result = await this.client.query(sql);
      this.delivery.heard();
      return Array.isArray(result) ? result[result.length - 1] : result;
    } catch (error) {
      throw sqlStateOf(this.lostBy) ? this.lostBy : error;
    }
  }

  private readonly noteLoss = (error: Error): void => {
    this.lostBy ??= error;
  };

  private release(destroy: boolean): void {
    if (this.isReleased) return;
    this.isReleased = true;
    this.client.release(destroy);
    this.client.off('error', this.noteLoss);
  }
}
