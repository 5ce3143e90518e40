import { addUsage, type LlmUsage } from '../usage.js';
import { listIn, nameIn, type Reader, type Shape, textIn, usageFrom } from './reader.js';

/** A list of LangChain's own messages, which no client can forge in JSON, or a prompt value. */
export function isLangChainRequest(request: Shape): boolean {
  const first = listIn(request.messages)[0];
  return typeof (first?.getType ?? request.toChatMessages) === 'function';
}

/** The messages and chunks of LangChain's chat models. */
export const langChain: Reader = {
  advice: 'Leave streamUsage on, and track the chunks before any output parser',

  request: (request) =>
    isLangChainRequest(request)
      ? { model: request.model, maxima: { maxTokens: request.maxTokens ?? request.max_tokens } }
      : undefined,

  // `withStructuredOutput` puts the message in `raw`.
  reply: (message) => usageIn(message) ?? usageIn(message.raw ?? {}),

  item(chunk, log) {
    if (chunk.type !== 'ai' && !('usage_metadata' in chunk)) return false;
    const { response_metadata: metadata, additional_kwargs: extras } = chunk;
    const text = textOf(chunk);
    const delta = usageIn(chunk);
    // The ids change within one answer, so a call is known to be new by what follows an ending.
    if ((log.hasStopped && text) || (log.isFinal && delta?.input)) log.endCall();
    const call = log.enter();
    log.addText(text);

    if (listIn(chunk.tool_call_chunks).length > 0) call.askForTools();
    const reason = metadata?.finish_reason ?? metadata?.finishReason ?? metadata?.stop_reason;
    if (reason ?? extras?.stop_reason) call.stop();
    call.model ??= modelIn(metadata);
    if (delta) log.report(addUsage(call.usage, delta), log.hasStopped);
    return true;
  },
};

const modelIn = (metadata: Shape | undefined): string | undefined =>
  nameIn(metadata?.model_name ?? metadata?.model);

function usageIn({ usage_metadata: usage, response_metadata }: Shape): LlmUsage | undefined {
  if (!usage) return undefined;
  return usageFrom(
    modelIn(response_metadata),
    usage.input_tokens,
    usage.output_tokens,
    usage.input_token_details?.cache_read,
    usage.input_token_details?.cache_creation,
    usage.output_token_details?.reasoning,
  );
}

function textOf({ content, tool_call_chunks, additional_kwargs }: Shape): string {
  let text = textIn(content) + textIn(additional_kwargs?.reasoning_content);
  for (const block of listIn(content)) {
    text += textIn(block?.text ?? block?.thinking ?? block?.reasoning);
  }
  for (const call of listIn(tool_call_chunks)) text += textIn(call?.name) + textIn(call?.args);
  return text;
}
