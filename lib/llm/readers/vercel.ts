import { isRecord } from '../../core/loose-input.js';
import type { LlmUsage } from '../usage.js';
import { isPrompt, type Reader, type Shape, textIn, usageFrom } from './reader.js';

/**
 * A chat completion has `messages` too, and its server may ignore `maxOutputTokens`. So that field
 * counts only beside a model that this SDK would take: an object, or a name such as 'openai/gpt-5'.
 */
export function isVercelRequest({
  model,
  prompt,
  messages,
  maxOutputTokens,
  stream,
}: Shape): boolean {
  if (!isPrompt(prompt) && !Array.isArray(messages)) return false;
  if (isRecord(model)) return true;
  if (maxOutputTokens === undefined || stream !== undefined) return false;
  return messages === undefined || model === undefined || textIn(model).includes('/');
}

/** The Vercel AI SDK: `generateText`, `embed` and their like, and the parts of a `fullStream`. */
export const vercel: Reader = {
  advice: "Track the result's fullStream, since its other streams have no usage",
  runsAhead: true,

  request(request) {
    const model = request.model?.modelId ?? request.model;
    const { maxOutputTokens, value, values } = request;
    if (isVercelRequest(request)) return { model, maxima: { maxOutputTokens } };
    return model !== undefined && isPrompt(value ?? values) ? { model } : undefined;
  },

  // `usage` is that of the last step only.
  reply: ({ totalUsage, usage, response, embedding, embeddings }) =>
    (embedding ?? embeddings)
      ? usageFrom(undefined, usage?.tokens, 0)
      : usageIn(response?.modelId, totalUsage ?? usage),

  item(part, log) {
    switch (part.type) {
      case 'text-delta':
      case 'reasoning-delta':
      case 'tool-input-delta':
        log.enter();
        log.addText(textIn(part.text ?? part.delta ?? part.textDelta ?? part.inputTextDelta));
        return true;
      case 'start':
        log.endCall();
        log.enter();
        return true;
      case 'start-step':
        if (log.hasStopped) log.endCall();
        log.enter();
        return true;
      case 'finish-step':
        if (log.hasStopped) log.endCall();
        log.enter().stop(part.finishReason === 'tool-calls');
        log.report(usageIn(part.response?.modelId, part.usage), true);
        return true;
      case 'finish': {
        const call = log.enter();
        // The total repeats the steps, so it counts only in a stream that showed none.
        if (!log.hasStopped) {
          log.report(usageIn(part.response?.modelId, part.totalUsage ?? part.usage), true);
        }
        call.stop(false);
        return true;
      }
      case 'abort':
        log.fail(undefined);
        return true;
      default:
        return false;
    }
  },
};

function usageIn(model: unknown, usage: Shape | undefined): LlmUsage | undefined {
  return usageFrom(
    model,
    usage?.inputTokens,
    usage?.outputTokens,
    usage?.inputTokenDetails?.cacheReadTokens ?? usage?.cachedInputTokens,
    usage?.inputTokenDetails?.cacheWriteTokens,
    usage?.outputTokenDetails?.reasoningTokens ?? usage?.reasoningTokens,
  );
}
