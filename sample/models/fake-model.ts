import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import type { ChatCompletion, ChatCompletionChunk, CompletionUsage } from 'openai/resources';
import { type ChatRequest, maxTokensOf } from '../chat/chat-request.js';
import type { Model } from './model.js';

const MS_PER_WORD = 5;

interface Answer {
  head: { id: string; created: number; model: string };
  words: string[];
  finish_reason: 'stop' | 'length';
  usage: CompletionUsage;
}

/** Not a language model: it says the last message back, and calls each word a token. */
export class FakeModel implements Model {
  async complete(request: ChatRequest, signal: AbortSignal): Promise<ChatCompletion> {
    const { head, words, finish_reason, usage } = answer(request);
    await sleep(MS_PER_WORD * words.length, undefined, { signal });
    const message = { role: 'assistant', content: words.join(''), refusal: null } as const;
    const choices = [{ index: 0, message, finish_reason, logprobs: null }];
    return { ...head, object: 'chat.completion', choices, usage };
  }

  async stream(
    request: ChatRequest,
    signal: AbortSignal,
  ): Promise<AsyncIterable<ChatCompletionChunk>> {
    return chunksOf(answer(request), signal);
  }
}

function answer(request: ChatRequest): Answer {
  const texts = request.messages.map(({ content }) =>
    typeof content === 'string' ? content : content.map(({ text }) => text).join(' '),
  );
  const wordsOf = (text: string): string[] => text.match(/\S+\s*/g) ?? [];
  const all = wordsOf(`The fake model heard: ${texts.at(-1)}`);
  const words = all.slice(0, maxTokensOf(request));
  const input = request.messages.length + wordsOf(texts.join(' ')).length;
  return {
    head: { id: `chatcmpl-${randomUUID()}`, created: Math.floor(Date.now() / 1000), model: 'fake' },
    words,
    finish_reason: words.length < all.length ? 'length' : 'stop',
    usage: {
      prompt_tokens: input,
      completion_tokens: words.length,
      total_tokens: input + words.length,
    },
  };
}

async function* chunksOf(
  { head, words, finish_reason, usage }: Answer,
  signal: AbortSignal,
): AsyncIterable<ChatCompletionChunk> {
  const chunk = { ...head, object: 'chat.completion.chunk' } as const;
  yield { ...chunk, choices: [{ index: 0, delta: { role: 'assistant' }, finish_reason: null }] };
  for (const content of words) {
    await sleep(MS_PER_WORD, undefined, { signal });
    yield { ...chunk, choices: [{ index: 0, delta: { content }, finish_reason: null }] };
  }
  yield { ...chunk, choices: [{ index: 0, delta: {}, finish_reason }] };
  yield { ...chunk, choices: [], usage };
}
