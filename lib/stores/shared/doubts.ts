import { inBackground } from '../../core/background.js';
import { type Call, Delivery, DOUBT_MS, type Inquiry, PATIENCE, type Verdict } from './driver.js';

export type VerdictListener = (verdict: Verdict<readonly Call[]>) => void;

/** A batch that was sent and never answered. */
export interface Doubt {
  readonly inquiry: Inquiry;
  readonly listeners: VerdictListener[];
  verdict?: Verdict<readonly Call[]>;
}

interface OpenDoubt {
  readonly giveUp: NodeJS.Timeout;
  asking?: Promise<void>;
  retry?: NodeJS.Timeout;
}

/** Finds out what became of the batches that one server never answered, once it is up. */
export class Doubts {
  private readonly open = new Map<Doubt, OpenDoubt>();
  private isClosed = false;

  constructor(
    private readonly isUp: () => boolean,
    private readonly timeoutMs: number,
  ) {}

  get isEmpty(): boolean {
    return this.open.size === 0;
  }

  /** The listener is told once. A batch that nobody follows is never asked about. */
  follow(doubt: Doubt, listener: VerdictListener): void {
    if (doubt.verdict || this.isClosed) return listener(doubt.verdict ?? 'unknown');
    doubt.listeners.push(listener);
    if (this.open.has(doubt)) return;
    this.open.set(doubt, { giveUp: inBackground(DOUBT_MS, () => this.decide(doubt, 'unknown')) });
    if (this.isUp()) void this.askAll();
  }

  /** Resolves when each has had one more try, however that went. */
  askAll(): Promise<unknown> {
    return Promise.all(
      [...this.open].map(([doubt, open]) => (open.asking ??= this.ask(doubt, open))),
    );
  }

  close(): void {
    this.isClosed = true;
    for (const doubt of this.open.keys()) this.decide(doubt, 'unknown');
  }

  private async ask(doubt: Doubt, open: OpenDoubt): Promise<void> {
    const delivery = new Delivery();
    clearTimeout(open.retry);
    const verdict = await new Promise<Doubt['verdict']>((resolve) => {
      open.retry = inBackground(this.timeoutMs * PATIENCE, () => resolve(undefined));
      doubt.inquiry(delivery).then(resolve, () => resolve(undefined));
    });
    delivery.abandon();
    clearTimeout(open.retry);
    open.asking = undefined;
    if (verdict) this.decide(doubt, verdict);
    else if (this.open.has(doubt))
      open.retry = inBackground(this.timeoutMs, () => this.isUp() && void this.askAll());
  }

  private decide(doubt: Doubt, verdict: Verdict<readonly Call[]>): void {
    const open = this.open.get(doubt);
    if (!open) return;
    this.open.delete(doubt);
    clearTimeout(open.giveUp);
    if (!open.asking) clearTimeout(open.retry);
    doubt.verdict = verdict;
    for (const listener of doubt.listeners.splice(0)) listener(verdict);
  }
}
