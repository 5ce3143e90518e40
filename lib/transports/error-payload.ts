import type { HttpException } from '@nestjs/common';
import { RateLimitException } from '../limiter/rate-limit.exception.js';
import { BadInputException } from '../policy/request.js';
import { StoreUnavailableException } from '../stores/store.js';

export const OWN_EXCEPTIONS = [RateLimitException, BadInputException, StoreUnavailableException];

export function isOwnException(error: unknown): error is HttpException {
  return OWN_EXCEPTIONS.some((type) => error instanceof type);
}

export interface ErrorPayload {
  message: string;
  code: string;
  violated?: string[];
  retryAfterMs?: number | null;
}

/** The error that a WebSocket or microservice client gets, in the shape of Nest's own. */
export function replyOf(exception: HttpException): ErrorPayload & { status: 'error' } {
  return { status: 'error', ...payloadOf(exception) };
}

/** What a client is told of one of this package's exceptions where there is no HTTP status. */
export function payloadOf(exception: HttpException): ErrorPayload {
  const { message } = exception;
  return { message, ...(exception as InstanceType<(typeof OWN_EXCEPTIONS)[number]>).extensions };
}
