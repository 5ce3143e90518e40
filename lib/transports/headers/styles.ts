import { leadOf, windowOf } from '../../limiter/decision.js';
import type { Rule, RuleClaim } from '../../policy/rule.js';
import type { Budget } from '../../stores/claim.js';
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
function resetMsOf({ retryAfterMs, resetMs }: RuleClaim): number {
  return retryAfterMs > 0 && retryAfterMs < Infinity ? retryAfterMs : resetMs;
}

function toSeconds(milliseconds: number): number {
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

interface RuleText {
  name: string;
  unit: string;
  /** The policy's member as last written, which seldom changes. */
  last?: { limit: number; windowMs: number; hasCost: boolean; member: string };
}

/** By budget, which lasts where a policy function makes a new rule for each request. */
const texts = new WeakMap<Budget, RuleText>();

/** A structured field's string is printable ASCII, so anything else is percent-encoded. */
function quote(text: string): string {
  const ascii = text.toWellFormed().replaceAll(/[^ -~]+|%/g, encodeURIComponent);
  return `"${ascii.replaceAll(/["\\]/g, '\\$&')}"`;
}

function textOf({ rule, budget }: RuleClaim): RuleText {
  let text = texts.get(budget);
  if (text) return text;
  // The draft registers no unit for tokens, and asks for a vendor's prefix on other parameters.
  text = { name: quote(rule.name), unit: rule.takesCost ? `;ntl-unit=${quote(rule.unit)}` : '' };
  texts.set(budget, text);
  return text;
}

function policyMember(text: RuleText, claim: RuleClaim, hasCost: boolean): string {
  const { limit } = claim;
  const windowMs = windowOf(claim);
  if (
    text.last?.limit !== limit ||
    text.last.windowMs !== windowMs ||
    text.last.hasCost !== hasCost
  ) {
    const window = claim.rule.holdsSlots ? ';qu="concurrent-requests"' : inSeconds('w', windowMs);
    const member = `${text.name};q=${limit}${window}${hasCost ? text.unit : ''}`;
    text.last = { limit, windowMs, hasCost, member };
  }
  return text.last.member;
}

/** A lifetime's quota has no window and no reset. */
function inSeconds(parameter: string, milliseconds: number): string {
  return milliseconds < Infinity ? `;${parameter}=${toSeconds(milliseconds)}` : '';
}

/** `a` and `w` are the draft's names. Today's clients read the same numbers from `r` and `t`. */
export const standard: HeaderWriter = {
  descriptions: {
    'RateLimit-Policy': 'For each limit: its quota (q) and its window in seconds (w).',
    RateLimit: 'For each limit: what is left (a, r) and the seconds until it resets (w, t).',
  },

  write(claims, hasCost, response) {
    let policies = '';
    let states = '';
    for (let index = 0; index < claims.length; index++) {
      const claim = claims[index];
      const text = textOf(claim);
      const { remaining } = claim;
      const resetMs = resetMsOf(claim);
      const comma = index === 0 ? '' : ', ';
      policies += comma + policyMember(text, claim, hasCost);
      states += `${comma}${text.name};a=${remaining}${inSeconds('w', resetMs)};r=${remaining}${inSeconds('t', resetMs)}`;
    }
    response.setHeader('ratelimit-policy', policies);
    response.setHeader('ratelimit', states);
  },
};

/** Units of money, or of anything else, would mislead a client that reads them as tokens. */
const TOKEN_UNIT = /token|^(?:input|output|prompt|completion)$/i;

const KINDS: Record<string, (rule: Rule) => boolean> = {
  requests: ({ unit }) => unit === 'requests',
  tokens: ({ unit }) => TOKEN_UNIT.test(unit),
};

/** As OpenAI writes them: `250ms`, `6s`, `6m0s`, `1h0m0s`. */
function asDuration(milliseconds: number): string {
  if (milliseconds > 0 && milliseconds < 1000) return `${milliseconds}ms`;
  const seconds = toSeconds(milliseconds);
  const hours = seconds >= 3600 ? `${Math.floor(seconds / 3600)}h` : '';
  const minutes = seconds >= 60 ? `${Math.floor(seconds / 60) % 60}m` : '';
  return `${hours}${minutes}${seconds % 60}s`;
}

/** For requests and for tokens, the limit that refused or is tightest. */
export const openai: HeaderWriter = {
  descriptions: Object.fromEntries(
    Object.keys(KINDS).flatMap((kind) => [
      [`x-ratelimit-limit-${kind}`, `The tightest limit on ${kind}.`],
      [`x-ratelimit-remaining-${kind}`, 'What is left of it.'],
      [`x-ratelimit-reset-${kind}`, 'The time until it resets, such as 6m0s.'],
    ]),
  ),

  write(claims, _hasCost, response) {
    for (const kind in KINDS) {
      const lead = leadOf(claims.filter(({ rule }) => KINDS[kind](rule)));
      if (!lead) continue;
      const resetMs = resetMsOf(lead);
      response.setHeader(`x-ratelimit-limit-${kind}`, String(lead.limit));
      response.setHeader(`x-ratelimit-remaining-${kind}`, String(lead.remaining));
      if (resetMs < Infinity) response.setHeader(`x-ratelimit-reset-${kind}`, asDuration(resetMs));
    }
  },
};

/** These headers have room for one limit: the one that refused, or is tightest. */
export const legacy: HeaderWriter = {
  descriptions: {
    'X-RateLimit-Limit': 'The tightest limit.',
    'X-RateLimit-Remaining': 'What is left of it.',
    'X-RateLimit-Reset': 'The seconds until it resets.',
  },

  write(claims, _hasCost, response) {
    const lead = leadOf(claims) as RuleClaim;
    const resetMs = resetMsOf(lead);
    response.setHeader('x-ratelimit-limit', String(lead.limit));
    response.setHeader('x-ratelimit-remaining', String(lead.remaining));
    if (resetMs < Infinity) response.setHeader('x-ratelimit-reset', String(toSeconds(resetMs)));
  },
};
