import { HttpException } from '@nestjs/common';
import type { ChatCompletion, ChatCompletionChunk } from 'openai/resources';
import type { ChatRequest } from '../chat/chat-request.js';

/** What answers a chat. It stops work when `signal` is aborted. */
export abstract class Model {
  abstract complete(request: ChatRequest, signal: AbortSignal): Promise<ChatCompletion>;

  /** The last chunk carries the usage. A stream that is cut short throws. */
  abstract stream(
    request: ChatRequest,
    signal: AbortSignal,
  ): Promise<AsyncIterable<ChatCompletionChunk>>;
}

/** The model turned the request away, and so used no tokens. */
export class ModelRefusedException extends HttpException {}
