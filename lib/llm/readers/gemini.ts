import type { LlmUsage } from '../usage.js';
import { countIn, isCount, listIn, type Reader, type Shape, textIn, usageFrom } from './reader.js';

/** `generateContent` and its stream. The SDK's `config` is `generationConfig` in the REST API. */
export const gemini: Reader = {
  request({ model, contents, config, generationConfig }) {
    if (contents === undefined || contents === null) return undefined;
    if (/embed/i.test(textIn(model))) return { model };
    // Only the SDK's request has the model in it, and each form ignores the other's field.
    const { maxOutputTokens, candidateCount } =
      (model === undefined ? (generationConfig ?? config) : config) ?? {};
    return { model, maxima: { maxOutputTokens }, answers: { candidateCount } };
  },

  reply: usageIn,

  /** Automatic function calling reports only its last step, and adds two turns for each other. */
  hiddenSteps({ automaticFunctionCallingHistory }) {
    const history = listIn(automaticFunctionCallingHistory);
    let steps = 0;
    while (hasPart(history.at(-1 - 2 * steps), 'functionResponse')) steps++;
    return steps;
  },

  item(chunk, log) {
    const { candidates, usageMetadata } = chunk;
    if (!Array.isArray(candidates) && !usageMetadata) return false;
    // The SDK yields the tools' results between two steps.
    if (!usageMetadata && hasPart(candidates[0]?.content, 'functionResponse')) {
      log.endCall();
      return true;
    }
    // When the SDK continues a long answer in a new request, it adds up the usage itself.
    const continues = usageMetadata?.initialPromptTokenCount < usageMetadata?.promptTokenCount;
    const call = log.enter(continues ? undefined : chunk.responseId);

    let stops = chunk.promptFeedback?.blockReason !== undefined;
    for (const candidate of listIn(candidates)) {
      let text = '';
      for (const part of listIn(candidate?.content?.parts)) {
        text += textIn(part?.text) + textIn(part?.executableCode?.code);
        if (!part?.functionCall) continue;
        text += JSON.stringify(part.functionCall);
        call.askForTools();
      }
      log.addText(text);
      stops ||= Boolean(candidate?.finishReason);
    }
    if (stops) call.stop();
    log.report(usageIn(chunk), stops || (log.hasStopped && !candidates?.length));
    return true;
  },
};

const hasPart = (content: Shape | undefined, kind: string): boolean =>
  listIn(content?.parts).some((part) => part?.[kind]);

/** Thoughts and the tools' prompts are not in the two main counts. A count of zero is left out. */
function usageIn({ modelVersion, usageMetadata: usage }: Shape): LlmUsage | undefined {
  if (!isCount(usage?.promptTokenCount) || !isCount(usage.candidatesTokenCount ?? 0)) {
    return undefined;
  }
  const thoughts = countIn(usage.thoughtsTokenCount);
  const input = usage.promptTokenCount + countIn(usage.toolUsePromptTokenCount);
  const output = countIn(usage.candidatesTokenCount) + thoughts;
  return usageFrom(modelVersion, input, output, usage.cachedContentTokenCount, 0, thoughts);
}
