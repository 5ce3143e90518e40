import { isRecord } from '../../core/loose-input.js';
import type { LlmUsage } from '../usage.js';
import { isLangChainRequest } from './langchain.js';
import { countIn, isCount, isPrompt, listIn, type Reader, type Shape } from './reader.js';
import { textIn, usageFrom } from './reader.js';
import { isVercelRequest } from './vercel.js';

/** Chat completions, the servers that copy them, and the replies of embeddings. */
export const openAiChat: Reader = {
  advice: 'Send stream_options: { include_usage: true }',

  request(request) {
    const { model, messages, prompt, max_tokens, max_completion_tokens, n, best_of } = request;
    if (isRecord(model) || !(Array.isArray(messages) || isPrompt(prompt))) return undefined;
    const hasOwnField = (max_tokens ?? max_completion_tokens ?? n ?? best_of) !== undefined;
    const isBedrock = model === undefined && request.modelId !== undefined;
    if (!hasOwnField && (isBedrock || isVercelRequest(request) || isLangChainRequest(request))) {
      return undefined;
    }
    return { model, maxima: { max_tokens, max_completion_tokens }, answers: { n, best_of } };
  },

  reply: usageIn,

  item(chunk, log) {
    if (!Array.isArray(chunk.choices)) return false;
    const usage = usageIn(chunk);
    // A role opens an answer, which tells calls apart on a server that repeats its ids.
    if (log.isFinal && !usage && chunk.choices[0]?.delta?.role) log.endCall();
    const call = log.enter(chunk.id);

    let hasText = false;
    let stops = false;
    for (const choice of listIn(chunk.choices)) {
      const text = textOf(choice?.delta) + textIn(choice?.text);
      log.addText(text);
      hasText ||= text !== '';
      if (!choice?.finish_reason) continue;
      stops = true;
      call.stop(choice.finish_reason === 'tool_calls' || choice.finish_reason === 'function_call');
    }
    // Some servers put the usage so far on every chunk.
    log.report(usage, stops || chunk.choices.length === 0 || (log.hasStopped && !hasText));
    return true;
  },
};

function usageIn({ model, usage }: Shape): LlmUsage | undefined {
  if (!isCount(usage?.prompt_tokens)) return undefined;
  const { prompt_tokens: input, total_tokens: total, prompt_tokens_details: cache } = usage;
  const stated = usage.completion_tokens ?? (total === input ? 0 : undefined);
  if (!isCount(stated)) return undefined;
  // Some compatible servers show reasoning only in the total.
  const output = Math.max(stated, countIn(total) - input);
  const reasoning = usage.completion_tokens_details?.reasoning_tokens;
  return usageFrom(
    model,
    input,
    output,
    cache?.cached_tokens,
    cache?.cache_write_tokens,
    reasoning,
  );
}

function textOf(delta: Shape | undefined): string {
  if (!delta) return '';
  let text =
    textIn(delta.content) +
    textIn(delta.refusal) +
    (textIn(delta.reasoning_content) || textIn(delta.reasoning)) +
    textIn(delta.audio?.transcript) +
    textIn(delta.function_call?.arguments);
  for (const call of listIn(delta.tool_calls)) {
    text += textIn(call?.function?.name) + textIn(call?.function?.arguments);
    text += textIn(call?.custom?.input);
  }
  return text;
}
