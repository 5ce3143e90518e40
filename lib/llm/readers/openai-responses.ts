import { isRecord } from '../../core/loose-input.js';
import type { LlmUsage } from '../usage.js';
import { isPrompt, listIn, type Reader, type Shape, textIn, usageFrom } from './reader.js';

/** The Responses API, and the requests of embeddings, which also have an `input`. */
export const openAiResponses: Reader = {
  request({ model, input, prompt, previous_response_id, conversation, max_output_tokens }) {
    if (!(isPrompt(input) || isRecord(prompt) || previous_response_id || conversation)) {
      return undefined;
    }
    const isBatch = Array.isArray(input) && input.length > 0 && !input.some(isRecord);
    if (isBatch || /embed/i.test(textIn(model))) return { model };
    return { model, maxima: { max_output_tokens } };
  },

  reply: usageIn,

  item({ type, delta, response }, log) {
    if (typeof type !== 'string' || !type.startsWith('response.')) return false;
    if (type === 'response.created') log.endCall();
    const call = log.enter(response?.id);
    // The delta of audio is base64.
    if (type !== 'response.audio.delta') log.addText(textIn(delta));
    if (response && ENDINGS.has(type)) {
      call.stop(listIn(response.output).some((item) => textIn(item?.type).endsWith('_call')));
      log.report(usageIn(response), true);
    }
    return true;
  },
};

const ENDINGS = new Set(['response.completed', 'response.incomplete', 'response.failed']);

function usageIn({ model, usage }: Shape): LlmUsage | undefined {
  return usageFrom(
    model,
    usage?.input_tokens,
    usage?.output_tokens,
    usage?.input_tokens_details?.cached_tokens,
    usage?.input_tokens_details?.cache_write_tokens,
    usage?.output_tokens_details?.reasoning_tokens,
  );
}
