import { BadRequestException } from '@nestjs/common';
import { Ajv } from 'ajv';

export interface ChatRequest {
  model: string;
  messages: { role: string; content: string | { type: 'text'; text: string }[] }[];
  max_tokens?: number | null;
  max_completion_tokens?: number | null;
  stream?: boolean | null;
  stream_options?: { include_usage?: boolean } | null;
}

const record = (properties: object, required: string[] = []): object => ({
  type: 'object',
  properties,
  required,
  additionalProperties: false,
});
const text = { type: 'string' };
const textPart = record({ type: { const: 'text' }, text }, ['type', 'text']);
const content = { type: ['string', 'array'], items: textPart };
const message = record({ role: text, name: text, content, refusal: {} }, ['role', 'content']);
const tokens = { type: ['integer', 'null'], minimum: 1, maximum: 1_000_000 };
const number = { type: ['number', 'null'] };

/** Only what the estimate covers. An image, or `n` answers, would cost more than was reserved. */
const isChatRequest = new Ajv({ allowUnionTypes: true }).compile<ChatRequest>(
  record(
    {
      model: text,
      messages: { type: 'array', minItems: 1, items: message },
      max_tokens: tokens,
      max_completion_tokens: tokens,
      stream: { type: ['boolean', 'null'] },
      stream_options: { ...record({ include_usage: { type: 'boolean' } }), nullable: true },
      n: { type: ['integer', 'null'], minimum: 1, maximum: 1 },
      stop: { type: ['string', 'array', 'null'], items: text },
      temperature: number,
      top_p: number,
      presence_penalty: number,
      frequency_penalty: number,
      seed: number,
      user: text,
    },
    ['model', 'messages'],
  ),
);

/** For an answer that is not streamed, and so cannot be cut off when the budget runs out. */
const DEFAULT_MAX_TOKENS = 1024;

/** Throws a 400 that names the field at fault. Only a stream comes back with no bound on its size. */
export function readChatRequest(body: unknown): ChatRequest {
  if (!isChatRequest(body)) {
    const [{ instancePath, message, params }] = isChatRequest.errors!;
    const field = `body${instancePath.replaceAll('/', '.')}`;
    const unknown: string | undefined = params.additionalProperty;
    throw new BadRequestException(
      unknown === undefined ? `${field} ${message}` : `${field}.${unknown} is not supported`,
    );
  }
  if (body.max_tokens && body.max_completion_tokens) {
    throw new BadRequestException('Give max_tokens or max_completion_tokens, not both');
  }
  const isBounded = body.stream || maxTokensOf(body);
  return isBounded ? body : { ...body, max_tokens: DEFAULT_MAX_TOKENS };
}

export function maxTokensOf(request: ChatRequest): number | undefined {
  return request.max_completion_tokens ?? request.max_tokens ?? undefined;
}
