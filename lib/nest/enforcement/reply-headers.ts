import type { Ruling } from '../../limiter/decision.js';
import type { LimitHeaders } from '../../transports/headers/limit-headers.js';
import { writeRetryHeaders } from '../../transports/headers/retry-headers.js';
import type { Plan } from '../discovery/plan.js';

/** Tells one request's client how its limits stand, on a transport whose replies have headers. */
export class ReplyHeaders {
  constructor(
    private readonly plan: Plan,
    private readonly style: LimitHeaders,
    private readonly response: unknown,
  ) {}

  write(ruling: Ruling, retryAfterMs: number = 0): void {
    const { transport, hasCost, settles } = this.plan;
    const setHeader = transport.headerSetterFor?.(this.response);
    if (!setHeader) return;
    this.style.write(ruling, hasCost || settles, this.response, setHeader);
    if (retryAfterMs > 0) writeRetryHeaders(retryAfterMs, this.response, setHeader);
  }

  /** For a ruling that has lost limits since the last was written. */
  replace(ruling: Ruling): void {
    const setHeader = this.plan.transport.headerSetterFor?.(this.response);
    if (setHeader) this.style.remove(this.response, setHeader);
    this.write(ruling);
  }
}
