import { inBackground } from '../../core/background.js';
import type { Outcome } from '../../limiter/holdings.js';

/**
 * Nest tells nobody when another guard or an interceptor ends a call. Where no response shows it
 * either, a handler that has not started within this time is taken to have been passed over.
 */
export const GRACE_MS = 1000;

/** Works out when a request is over, and how it ended: its handler is done and its response too. */
export class Lifecycle {
  /** Called when the response ends, for a stream that nobody may pull again. */
  onResponseEnd: (() => void) | undefined;
  /** Whether it was taken to be over, and its slots were freed, though it might still go on. */
  hasLapsed = false;

  private response: Outcome | 'open' | 'none' = 'none';
  private handlerOutcome: Outcome = 'success';
  private isAdmitted = false;
  private hasStarted = false;
  private running = 0;
  private grace: NodeJS.Timeout | undefined;

  /** @param onOver May be told `'unknown'` first, and the real outcome later. */
  constructor(private readonly onOver: (outcome: Outcome) => void) {}

  get hasResponse(): boolean {
    return this.response !== 'none';
  }

  get hasResponseEnded(): boolean {
    return this.response !== 'none' && this.response !== 'open';
  }

  begin(watchResponse: ((onEnd: (outcome: Outcome) => void) => void) | undefined): void {
    if (!watchResponse) return this.review();
    this.response = 'open';
    watchResponse((outcome) => {
      this.response = outcome;
      this.onResponseEnd?.();
      this.review();
    });
  }

  /** Every guard has let the request through. */
  admit(): void {
    this.isAdmitted = true;
    this.hasLapsed = false;
    this.review();
  }

  /** The handler, or a stream that it returned, is at work. */
  start(): void {
    this.hasStarted = true;
    this.hasLapsed = false;
    // An interceptor may run a handler again, and then the last try counts.
    if (this.running++ === 0) this.handlerOutcome = 'success';
    clearTimeout(this.grace);
  }

  stop(outcome: Outcome): void {
    if (outcome !== 'success') this.handlerOutcome = outcome;
    this.running--;
    this.review();
  }

  private review(): void {
    const { response } = this;
    if (this.running > 0 || response === 'open') return;
    clearTimeout(this.grace);
    if (!this.hasStarted && (response === 'none' || response === 'unknown')) {
      this.grace = inBackground(GRACE_MS, () => {
        this.hasLapsed = true;
        this.onOver('unknown');
      });
      return;
    }
    this.hasLapsed = true;
    if (response === 'unknown') this.onOver('unknown');
    else this.onOver(response === 'failure' || !this.isAdmitted ? 'failure' : this.handlerOutcome);
  }
}
