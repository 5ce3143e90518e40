import type { RuleClaim } from '../../policy/rule.js';
import type { HeaderTarget } from '../transport.js';

/**
 * - `'standard'`: `RateLimit` and `RateLimit-Policy`, from the IETF draft.
 * - `'legacy'`: `X-RateLimit-Limit`, `X-RateLimit-Remaining` and `X-RateLimit-Reset`.
 * - `'openai'`: `x-ratelimit-{limit,remaining,reset}-{requests,tokens}`.
 */
export type HeaderStyle = 'standard' | 'legacy' | 'openai';

/** A client that saw a dry run would slow down for it, and no header can hold `Infinity`. */
export const isShown = ({ rule, limit }: RuleClaim): boolean => !rule.dryRun && limit < Infinity;

export interface HeaderWriter {
  /** What each header means, by its name. */
  readonly descriptions: Record<string, string>;
  /**
   * @param claims At least one. None is a dry run or unlimited.
   * @param hasCost Whether a request may cost something other than 1.
   */
  write(claims: readonly RuleClaim[], hasCost: boolean, response: HeaderTarget): void;
}

/**
 * A limit's wait when it refused and waiting helps, and else the time until it is whole again. That
 * is `Infinity` for a lifetime's quota.
 */
export function resetMsOf({ retryAfterMs, resetMs }: RuleClaim): number {
  return retryAfterMs > 0 && retryAfterMs < Infinity ? retryAfterMs : resetMs;
}

export function toSeconds(milliseconds: number): number {
  return Math.ceil(milliseconds / 1000);
}

/** The official OpenAI client retries at once when told to wait for longer than this. */
const LONGEST_OBEYED_WAIT_MS = 60_000;

export function writeRetryHeaders(retryAfterMs: number, response: HeaderTarget): void {
  if (retryAfterMs < Infinity) {
    response.setHeader('retry-after', String(toSeconds(retryAfterMs)));
    response.setHeader('retry-after-ms', String(retryAfterMs));
  }
  if (retryAfterMs > LONGEST_OBEYED_WAIT_MS) response.setHeader('x-should-retry', 'false');
}
