import type { LlmUsage } from '../usage.js';
import { countIn, isCount, type Reader, type Shape, textIn, usageFrom } from './reader.js';

/** Converse and ConverseStream. Their replies do not name the model. */
export const bedrock: Reader = {
  request({ modelId, messages, promptVariables, inferenceConfig }) {
    if (modelId === undefined || !(Array.isArray(messages) || promptVariables)) return undefined;
    return { model: modelId, maxima: { maxTokens: inferenceConfig?.maxTokens } };
  },

  // Without these two fields its usage reads the same as the Vercel AI SDK's.
  reply: ({ usage }) =>
    (usage?.cacheReadInputTokens ?? usage?.cacheWriteInputTokens) === undefined
      ? undefined
      : usageIn(usage),

  item(event, log) {
    if (event.contentBlockDelta) {
      const { delta } = event.contentBlockDelta;
      log.enter();
      log.addText(textIn(delta?.text ?? delta?.toolUse?.input ?? delta?.reasoningContent?.text));
    } else if (event.messageStart) {
      log.endCall();
      log.enter();
    } else if (event.messageStop) {
      log.enter().stop(event.messageStop.stopReason === 'tool_use');
    } else if (event.metadata?.usage) {
      log.enter();
      log.report(usageIn(event.metadata.usage), true);
    } else {
      return Boolean(event.contentBlockStart ?? event.contentBlockStop);
    }
    return true;
  },
};

/** `inputTokens` leaves out what was read from the cache or written to it. */
function usageIn(usage: Shape): LlmUsage | undefined {
  if (!isCount(usage.inputTokens)) return undefined;
  const read = countIn(usage.cacheReadInputTokens);
  const written = countIn(usage.cacheWriteInputTokens);
  return usageFrom(
    undefined,
    usage.inputTokens + read + written,
    usage.outputTokens,
    read,
    written,
  );
}
