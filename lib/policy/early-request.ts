import { adopt, attempt, type MaybePromise } from '../core/maybe-promise.js';
import type { FromRequest, RateLimitRequest } from './request.js';

/** The answer of a function that cannot be asked until the app's guards have run. */
export const LATER = Symbol('later');

/** Stops such a function before it acts on a user who is not known yet. */
const TOO_EARLY = new Error('Not known before the guards have run. The function is asked again.');

/** A request before the app's guards. It notices a function reaching for what they provide. */
export abstract class EarlyRequest implements RateLimitRequest {
  /** Unset until a function is asked. */
  #wasTooEarly: boolean | undefined;

  abstract get ip(): string;
  abstract get headers(): RateLimitRequest['headers'];
  abstract get params(): RateLimitRequest['params'];
  abstract get query(): RateLimitRequest['query'];
  abstract get body(): unknown;

  get user(): never {
    return this.#stop();
  }

  get raw(): never {
    return this.#stop();
  }

  get context(): never {
    return this.#stop();
  }

  /** Calls a user's function, one at a time. Only an early request can give {@link LATER}. */
  static ask(question: FromRequest<unknown>, request: RateLimitRequest): MaybePromise<unknown> {
    if (!(request instanceof EarlyRequest)) return adopt(question(request));
    // A copy made by spreading would lack every field. This stops the function that makes one.
    if (request.#wasTooEarly === undefined) Object.defineProperty(request, 'user', OWN_USER);
    request.#wasTooEarly = false;
    const answer = attempt(
      () => adopt(question(request)),
      (error) => {
        if (!request.#wasTooEarly) throw error;
      },
    );
    // The function may have caught the throw, so the flag decides.
    if (!(answer instanceof Promise)) return request.#wasTooEarly ? LATER : answer;
    return answer.then((value: unknown) => (request.#wasTooEarly ? LATER : value));
  }

  #stop(): never {
    this.#wasTooEarly = true;
    throw TOO_EARLY;
  }
}

const OWN_USER = {
  ...Object.getOwnPropertyDescriptor(EarlyRequest.prototype, 'user'),
  enumerable: true,
};
