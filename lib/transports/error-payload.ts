import type { HttpException } from '@nestjs/common';
import { RateLimitException } from '../limiter/rate-limit.exception.js';

export interface ErrorPayload {
  message: string;
  code: string;
  violated?: string[];
  retryAfterMs?: number | null;
}

/** What a client is told of one of this package's exceptions where there is no HTTP status. */
export function payloadOf(exception: HttpException): ErrorPayload {
  const { message } = exception;
  if (exception instanceof RateLimitException) {
    const { code, violated, retryAfterMs } = exception.getResponse();
    return { message, code, violated, retryAfterMs };
  }
  return { message, code: exception.getStatus() === 400 ? 'BAD_REQUEST' : 'SERVICE_UNAVAILABLE' };
}
