import { HttpException, HttpStatus } from '@nestjs/common';
import { type Decision, violatedBy } from './decision.js';

/** The body of a 429. */
export interface RateLimitErrorBody {
  /** The HTTP status. */
  statusCode: 429;
  /** The name of that status. */
  error: 'Too Many Requests';
  /** For people. Programs should read `code` and `retryAfterMs`. */
  message: string;
  /** `'COST_EXCEEDS_LIMIT'` when waiting cannot help, and else `'RATE_LIMITED'`. */
  code: NonNullable<Decision['code']>;
  /** The names of the limits that refused. */
  violated: string[];
  /** `null` when waiting cannot help. */
  retryAfterMs: number | null;
}

/**
 * A refusal. The app's exception filters see it, and left alone it becomes a 429, or each
 * transport's own kind of error. It has no stack trace, which would be most of a refusal's cost.
 */
export class RateLimitException extends HttpException {
  constructor(
    /** The refusal, with how each limit stands. */
    readonly decision: Decision,
  ) {
    const body = bodyOf(decision);
    const { stackTraceLimit } = Error;
    // Unlike an assignment, this does not throw where the built-in objects are frozen.
    Reflect.set(Error, 'stackTraceLimit', undefined);
    super(body, HttpStatus.TOO_MANY_REQUESTS);
    Reflect.set(Error, 'stackTraceLimit', stackTraceLimit);
    this.stack = `${this.name}: ${this.message}`;
  }

  /** The body of the 429, for a filter that sends its own. */
  override getResponse(): RateLimitErrorBody {
    return super.getResponse() as RateLimitErrorBody;
  }
}

function bodyOf(decision: Decision): RateLimitErrorBody {
  const { retryAfterMs } = decision;
  const canWait = retryAfterMs !== Infinity;
  return {
    statusCode: 429,
    error: 'Too Many Requests',
    message: canWait
      ? `Rate limit exceeded. Try again in ${Math.ceil(retryAfterMs / 1000)} s.`
      : `The request costs more than the limit of ${decision.limit}. Waiting will not help.`,
    code: canWait ? 'RATE_LIMITED' : 'COST_EXCEEDS_LIMIT',
    violated: violatedBy(decision),
    retryAfterMs: canWait ? retryAfterMs : null,
  };
}
