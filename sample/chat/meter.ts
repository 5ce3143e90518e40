import { RateLimitException, type Reservation } from 'nestjs-token-limiter';
import type { ChatCompletionChunk, CompletionUsage } from 'openai/resources';
import { costOf } from '../plans.js';
import { type ChatRequest, maxTokensOf } from './chat-request.js';

/** A stream with no `max_tokens` reserves its output this many tokens at a time. */
const STEP = 256;

/**
 * No token is shorter than a byte. English has about four bytes to a token, but a call that is cut
 * short never reports its usage, so the estimate must not be too low. Your model's tokenizer would
 * give a closer figure.
 */
const tokensAtMost = (text: string): number => Buffer.byteLength(text);

const inputOf = (request: ChatRequest): number => tokensAtMost(JSON.stringify(request.messages));

export function estimate(request: ChatRequest): Record<string, number> {
  return costOf(inputOf(request), maxTokensOf(request) ?? STEP);
}

/** Settles at what the model reports. Without a sound report, the estimate stays charged. */
export async function settle(
  reservation: Reservation,
  usage: CompletionUsage | null | undefined,
): Promise<void> {
  const input = usage?.prompt_tokens ?? 0;
  const output = usage?.completion_tokens ?? -1;
  if (input > 0 && output >= 0) await reservation.settle(costOf(input, output));
}

/**
 * Passes on each chunk once it is paid for, and throws when the budget has run out. A stream that
 * ends early for any reason keeps all that it has reserved.
 */
export async function* metered(
  chunks: AsyncIterable<ChatCompletionChunk>,
  request: ChatRequest,
  reservation: Reservation,
): AsyncIterable<ChatCompletionChunk> {
  const maxTokens = maxTokensOf(request);
  let reserved = maxTokens ?? STEP;
  let output = 0;
  let pieces = 0;
  let last: ChatCompletionChunk | undefined;

  for await (last of chunks) {
    const text = last.choices.map(({ delta }) => textOf(delta)).join('');
    output += tokensAtMost(text);
    if (text) pieces++;
    // Each piece is at least a token, so more of them show a server that ignores `max_tokens`.
    if (pieces > (maxTokens ?? 0) && output > reserved) {
      const more = Math.max(STEP, output - reserved);
      const decision = await reservation.extend(costOf(0, more));
      if (!decision.allowed) {
        // The client does not get this chunk, but the model has made it.
        await reservation.settle(costOf(inputOf(request), output));
        throw new RateLimitException(decision);
      }
      reserved += more;
    }
    yield last;
  }
  await settle(reservation, last?.usage);
}

/** Some servers stream reasoning in a field of their own, so every text counts. */
function textOf(delta: object): string {
  const fields: unknown[] = Object.values({ ...delta, role: null });
  return fields.filter((field) => typeof field === 'string').join('');
}
