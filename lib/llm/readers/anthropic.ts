import type { LlmUsage } from '../usage.js';
import { countIn, isCount, listIn, type Reader, type Shape, textIn, usageFrom } from './reader.js';

/** The iterations whose tokens the totals leave out. */
const EXTRA_ITERATIONS = new Set<unknown>(['compaction', 'advisor_message']);

/** The Messages API. */
export const anthropic: Reader = {
  // Its requests have the shape of a chat completion's.
  request: () => undefined,

  reply({ type, model, usage }) {
    const cache = usage?.cache_read_input_tokens ?? usage?.cache_creation_input_tokens;
    const isOurs = type === 'message' || (cache ?? usage?.iterations) !== undefined;
    return isOurs && isCount(usage?.input_tokens) ? usageIn(model, usage) : undefined;
  },

  item(event, log) {
    const { message, delta } = event;
    switch (event.type) {
      case 'content_block_delta':
        log.enter();
        log.addText(
          textIn(delta?.text ?? delta?.partial_json ?? delta?.thinking ?? delta?.content),
        );
        return true;
      case 'message_start': {
        log.endCall();
        const call = log.enter(message?.id);
        call.fields = { ...message?.usage, model: message?.model };
        log.report(usageIn(message?.model, call.fields!), false);
        return true;
      }
      case 'message_delta': {
        const call = log.enter();
        const fields = (call.fields ??= {});
        // Each field is a total so far, or null where it has not changed.
        for (const [name, value] of Object.entries(event.usage ?? {}))
          if (value) fields[name] = value;
        call.stop(delta?.stop_reason === 'tool_use');
        const isFinal = isCount(event.usage?.output_tokens) && delta?.stop_reason !== null;
        log.report(usageIn(fields.model, fields), isFinal);
        return true;
      }
      // The tool runner yields whole messages.
      case 'message':
        if (!event.usage) return false;
        log.enter(event.id).stop(event.stop_reason === 'tool_use');
        log.report(usageIn(event.model, event.usage), true);
        return true;
      default:
        return event.type === 'content_block_start' || event.type === 'content_block_stop';
    }
  },
};

/** Anthropic's `input_tokens` leaves out what was read from the cache or written to it. */
function usageIn(model: unknown, usage: Shape): LlmUsage | undefined {
  if (!isCount(usage.output_tokens)) return undefined;
  const extras = listIn(usage.iterations).filter((part) => EXTRA_ITERATIONS.has(part?.type));
  const sum = (name: string): number =>
    extras.reduce((total: number, part) => total + countIn(part?.[name]), countIn(usage[name]));
  const read = sum('cache_read_input_tokens');
  const written = sum('cache_creation_input_tokens');
  const input = sum('input_tokens') + read + written;
  const thinking = usage.output_tokens_details?.thinking_tokens;
  return usageFrom(model, input, sum('output_tokens'), read, written, thinking);
}
