import { type MaybePromise, rejection } from '../../core/maybe-promise.js';
import { toGraphqlError } from '../../transports/graphql.js';
import { isOwnException } from './rate-limit.filter.js';
import type { Visit } from './visit.js';

/** Runs a stage of a visit as a guard. A plain boolean saves Nest an `await`. */
export function pass(visit: Visit, stage: 'beforeGuards' | 'afterGuards'): MaybePromise<boolean> {
  try {
    const refusal = stage === 'beforeGuards' ? visit.beforeGuards() : visit.afterGuards();
    if (!refusal) return true;
    return refusal instanceof Promise ? passLater(visit, refusal) : fail(visit, refusal);
  } catch (error) {
    return fail(visit, error);
  }
}

function passLater(visit: Visit, stage: Promise<unknown>): Promise<boolean> {
  return stage.then(
    (refusal) => !refusal || fail(visit, refusal),
    (error: unknown) => fail(visit, error),
  );
}

function fail({ plan }: Visit, error: unknown): Promise<never> {
  const reason = !plan.isFiltered && isOwnException(error) ? toGraphqlError(error) : error;
  return Promise.resolve(rejection(reason));
}
