import { inBackground } from '../../core/background.js';
import type { Pool } from './session.js';
import { type Statements, SWEEP_ROWS } from './statements.js';

const SWEEP_AFTER_MS = 5000;

/**
 * Deletes expired rows in the background, a few hundred at a time. It sweeps soon after each use of
 * the store, and once more when the last row that it wrote has expired. Sweeping an idle pool all
 * the time would hold a connection open, and with it a process that has finished.
 */
export class RowSweeper {
  private timer: NodeJS.Timeout | undefined;
  private isDueSoon = false;
  private lastExpiry = 0;
  private isStopped = false;

  constructor(
    private readonly pool: Pool,
    private readonly statements: Statements,
  ) {}

  noteUse(longestLifeMs: number): void {
    this.lastExpiry = Math.max(this.lastExpiry, performance.now() + longestLifeMs);
    if (this.isDueSoon) return;
    this.isDueSoon = true;
    this.schedule(SWEEP_AFTER_MS);
  }

  stop(): void {
    this.isStopped = true;
    clearTimeout(this.timer);
  }

  private schedule(delayMs: number): void {
    clearTimeout(this.timer);
    if (!this.isStopped) this.timer = inBackground(delayMs, () => void this.sweep());
  }

  private async sweep(): Promise<void> {
    this.isDueSoon = true;
    const startedAt = performance.now();
    // A failure here is an outage that calls will report. The next sweep makes up for it.
    const result = await this.pool.query(this.statements.sweep()).catch(() => undefined);
    this.isDueSoon = (result?.rowCount ?? 0) >= SWEEP_ROWS;
    if (this.isDueSoon) this.schedule(1);
    else if (this.lastExpiry > startedAt) {
      this.schedule(this.lastExpiry - startedAt + 100);
    }
  }
}
