import type { MaybePromise } from '../../core/maybe-promise.js';
import { toGraphqlError } from '../../transports/graphql.js';
import { isOwnException } from './rate-limit.filter.js';
import type { Visit } from './visit.js';

/** Runs a stage of a visit as a guard. A plain boolean saves Nest an `await`. */
export function pass(visit: Visit, stage: 'beforeGuards' | 'afterGuards'): MaybePromise<boolean> {
  try {
    const result = visit[stage]();
    if (!result) return true;
    return result.then(
      () => true,
      (error: unknown) => Promise.reject(prepare(error, visit)),
    );
  } catch (error) {
    return Promise.reject(prepare(error, visit));
  }
}

function prepare(error: unknown, { plan }: Visit): unknown {
  return !plan.isFiltered && isOwnException(error) ? toGraphqlError(error) : error;
}
