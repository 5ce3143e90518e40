import { show } from '../core/bounds.js';
import { isRecord } from '../core/loose-input.js';
import { BadInputException } from '../policy/request.js';
import { promptSize } from './prompt-size.js';
import { READERS } from './readers/index.js';
import { type Declared, MAX_TOKENS, type Shape } from './readers/reader.js';
import { type LlmUsage, plainUsage } from './usage.js';

const MAX_ANSWERS = 1000;

/**
 * The most that a request to a provider can use, as far as it shows. An SDK ignores the fields of
 * other APIs, so a request that has the shape of several is taken at the dearest.
 *
 * @throws A 400 if it has no known shape, or a bad maximum.
 */
export function estimateUsage(
  providerRequest: unknown,
  defaultOutput: number,
  countTokens: (text: string) => number,
): LlmUsage {
  const request = asRecord(providerRequest);
  const shapes = READERS.flatMap((reader) => reader.request(request) ?? []);
  if (shapes.length === 0) {
    throw new BadInputException(
      'The request for the model has no known shape. It needs messages, input, contents or prompt',
    );
  }
  const output = Math.max(...shapes.map((shape) => outputOf(shape, defaultOutput)));
  return plainUsage(modelOf(shapes), promptSize(request, countTokens), output);
}

/** LangChain's models take a bare text, or a bare list of messages. */
function asRecord(request: unknown): Shape {
  if (isRecord(request)) return request;
  const messages = typeof request === 'string' ? [request] : request;
  return Array.isArray(messages) && messages.length > 0 && request !== '' ? { messages } : {};
}

function modelOf(shapes: Declared[]): string | undefined {
  const model = shapes.find((shape) => shape.model)?.model;
  if (shapes.some((shape) => shape.model && shape.model !== model)) {
    throw new BadInputException('The request names two different models');
  }
  if (model === undefined || typeof model === 'string') return model;
  throw new BadInputException(`The model must be a name, not ${show(model)}`);
}

function outputOf({ maxima, answers = {} }: Declared, defaultOutput: number): number {
  if (!maxima) return 0;
  return (largest(maxima, MAX_TOKENS) ?? defaultOutput) * (largest(answers, MAX_ANSWERS) ?? 1);
}

/** Returns undefined if none of the fields is set. */
function largest(fields: Record<string, unknown>, most: number): number | undefined {
  let found: number | undefined;
  for (const [name, value] of Object.entries(fields)) {
    if (value === undefined || value === null) continue;
    if (typeof value !== 'number' || !Number.isInteger(value) || value < 1 || value > most) {
      throw new BadInputException(
        `${name} must be a whole number from 1 to ${most}, not ${show(value)}`,
      );
    }
    found = Math.max(found ?? 0, value);
  }
  return found;
}
