import { HttpException, HttpStatus } from '@nestjs/common';
import { known, type View } from '../policy/early-request.js';
import type { RateLimitRequest } from '../policy/request.js';
import { type Decision, violatedBy } from './decision.js';

/** The body of a 429. */
export interface RateLimitErrorBody {
  /** The HTTP status. */
  statusCode: 429;
  /** The name of that status. */
  error: 'Too Many Requests';
  /** For people. Programs should read `code` and `retryAfterMs`. */
  message: string;
  /** `'QUOTA_EXHAUSTED'` for a spent quota, `'COST_EXCEEDS_LIMIT'` if no wait helps, or `'RATE_LIMITED'`. */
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
  readonly #request: View | undefined;

  constructor(
    /** The refusal, with how each limit stands. */
    readonly decision: Decision,
    request?: View,
  ) {
    const body = bodyOf(decision);
    const { stackTraceLimit } = Error;
    // Unlike an assignment, this does not throw where the built-in objects are frozen.
    Reflect.set(Error, 'stackTraceLimit', undefined);
    super(body, HttpStatus.TOO_MANY_REQUESTS);
    Reflect.set(Error, 'stackTraceLimit', stackTraceLimit);
    this.stack = `${this.name}: ${this.message}`;
    this.#request = request;
  }

  /** The request that was refused, if there is one. It may hold secrets, so loggers do not see it. */
  get request(): RateLimitRequest | undefined {
    return known(this.#request);
  }

  /** What a GraphQL server sends with the error, also after a filter of the app has rethrown it. */
  get extensions(): Pick<RateLimitErrorBody, 'code' | 'violated' | 'retryAfterMs'> {
    const { code, violated, retryAfterMs } = this.getResponse();
    return { code, violated, retryAfterMs };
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
    message: messageOf(decision),
    code: decision.code ?? (canWait ? 'RATE_LIMITED' : 'COST_EXCEEDS_LIMIT'),
    violated: violatedBy(decision),
    retryAfterMs: canWait ? retryAfterMs : null,
  };
}

function messageOf({ code, retryAfterMs, limit }: Decision): string {
  const isQuota = code === 'QUOTA_EXHAUSTED';
  if (retryAfterMs < Infinity) {
    const cause = isQuota ? 'Quota exhausted' : 'Rate limit exceeded';
    return `${cause}. Try again in ${Math.ceil(retryAfterMs / 1000)} s.`;
  }
  const most = isQuota ? 'is left of the quota' : `the limit of ${limit}`;
  return `The request costs more than ${most}. Waiting will not help.`;
}
