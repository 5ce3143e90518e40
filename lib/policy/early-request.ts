import { adopt, andThen, attempt, type MaybePromise } from '../core/maybe-promise.js';
import type { FromRequest, RateLimitRequest } from './request.js';

/** The answer of a function that cannot be asked until the app's guards have run. */
export const LATER = Symbol('later');

/** Stops such a function before it acts on a user who is not known yet. */
const TOO_EARLY = new Error('Not known before the guards have run. The function is asked again.');

/** A request before the app's guards. It notices a function reaching for what they provide. */
export abstract class EarlyRequest {
  #wasTooEarly = false;
  /**
   * What functions get. They get the same, since an app may cache a lookup by it, until one is
   * stopped: what that one has cached is spoilt.
   */
  #watched: RateLimitRequest | undefined;

  /** Gives a field of the request, or {@link LATER}. */
  abstract read(field: string | symbol): unknown;

  /** A view that stops nobody, for events and exceptions. */
  abstract knownSoFar(): RateLimitRequest;

  /** Calls a user's function, one at a time. Only an early request can give {@link LATER}. */
  static ask(question: FromRequest<unknown>, view: View): MaybePromise<unknown> {
    if (!(view instanceof EarlyRequest)) return adopt(question(view));
    view.#wasTooEarly = false;
    const watched = (view.#watched ??= new Proxy(view, EarlyRequest.#TRAP) as never);
    const answer = attempt(
      () => adopt(question(watched)),
      (error) => {
        if (!view.#wasTooEarly) throw error;
      },
    );
    // The function may have caught the throw, so the flag decides.
    return andThen(answer, (value: unknown) => (view.#wasTooEarly ? LATER : value));
  }

  static readonly #TRAP: ProxyHandler<EarlyRequest> = {
    get(view, field) {
      const value = view.read(field);
      return value === LATER ? view.#stop() : value;
    },
    // A copy made by spreading would lack every field, so listing them is like reading `user`.
    ownKeys: (view) => view.#stop(),
  };

  #stop(): never {
    this.#wasTooEarly = true;
    this.#watched = undefined;
    throw TOO_EARLY;
  }
}

/** A request, as far as it is known. */
export type View = RateLimitRequest | EarlyRequest;

export function known(view: View | undefined): RateLimitRequest | undefined {
  return view instanceof EarlyRequest ? view.knownSoFar() : view;
}
