import { andThen, attempt, type MaybePromise } from '../core/maybe-promise.js';
import { Admission } from '../limiter/admission.js';
import { type LimiterContext, Terms } from '../limiter/terms.js';
import { checkNames, type CompiledPolicy } from '../policy/compiled-policy.js';
import { known, LATER, type View } from '../policy/early-request.js';
import { type Rule, type RuleClaim, ruleOf } from '../policy/rule.js';
import type { LimitHeaders } from '../transports/headers/limit-headers.js';
import { headerTargetOf } from '../transports/http.js';
import type { Step } from '../transports/platforms.js';
import type { RequestReader } from '../transports/request-reader.js';
import { KnownRequest, LazyEarlyRequest, type RequestSource } from '../transports/request-views.js';
import type { Origin } from '../transports/transport.js';

const PLACE = 'The beforeRouting option';

/** The `beforeRouting` option: one decision for each HTTP request, before the app sees it. */
export class BeforeRouting extends Terms {
  readonly settles = false;

  /** Throws if the policy has a limit that cannot be decided there. */
  constructor(
    policy: CompiledPolicy,
    private readonly context: LimiterContext & { reader: RequestReader; headers: LimitHeaders },
  ) {
    super('consume', PLACE, [policy], context);
    checkRules(policy.rules);
  }

  prepare(_call: unknown, claims: readonly RuleClaim[]): void {
    if (this.hasFunction) checkRules(claims.map(ruleOf));
  }

  /** `!user` would exempt everyone. */
  viewForSkip(view: View): View {
    return new WaryRequest(sourceOf(known(view)?.raw), this.context.reader.addresses);
  }

  /** Calls `next` once, with an error if the request is to go no further. */
  readonly gate: Step = (request, reply, next) => {
    if (isPreflight(request)) return next();
    const obstacle = attempt(
      () => this.decide(request, reply),
      // Both platforms take a falsy error for none.
      (error) => error || new Error(`A function in ${PLACE} failed`),
    );
    // Fastify would take a promise for an async hook, and go on when it resolves.
    void andThen(obstacle, (error: unknown) => next(error));
  };

  /** Returns the refusal, or undefined. */
  private decide(request: Origin, reply: unknown): MaybePromise<unknown> {
    const { headers, reader } = this.context;
    const source = sourceOf(request);
    const view = new KnownRequest(source, request, reader.addresses, undefined);
    const admission = new Admission(this);
    return andThen(admission.run(view), () => {
      const { claims } = admission;
      const refusal = admission.isRefused ? admission.refusal : undefined;
      const response = headerTargetOf(reply);
      if (!response || claims.length === 0) return refusal;
      const seen = refusal ? view : new WaryRequest(source, reader.addresses);
      const retryAfterMs = refusal?.decision.retryAfterMs;
      headers.write({ claims, hasCost: false, view: seen }, response, false, retryAfterMs);
      if (!refusal) headers.keep(claims, response);
      return refusal;
    });
  }
}

/** A browser's preflight has no body, so one that has is counted before that is parsed. */
function isPreflight({ method, headers = {} }: Origin): boolean {
  return (
    method === 'OPTIONS' &&
    headers.origin !== undefined &&
    headers['access-control-request-method'] !== undefined &&
    headers['transfer-encoding'] === undefined &&
    !Number(headers['content-length'])
  );
}

function checkRules(rules: readonly Rule[]): void {
  checkNames(rules, PLACE);
  for (const rule of rules) {
    if (rule.period && rule.scope.place === PLACE) {
      throw new TypeError(
        `${PLACE}: a quota must be in a named policy. Move it to the module's policies, and give its name here`,
      );
    }
    const obstacle = obstacleTo(rule);
    if (!obstacle) continue;
    throw new TypeError(`${PLACE} takes no ${obstacle}. Move that limit to always or a @RateLimit`);
  }
}

function obstacleTo({ key, holdsSlots, count }: Rule): string | undefined {
  if (key === 'user') return "key: 'user', since no guard has run by then";
  if (holdsSlots) return 'concurrency, since it does not follow a request to its end';
  return count === 'all' ? undefined : 'count, since its charge stays whatever follows';
}

/** A request that has no user, no body and no handler yet. */
function sourceOf(raw: Origin): RequestSource {
  return { raw, context: undefined, handler: '', address: undefined, origin: () => raw };
}

/** A static file server resolves `..`, written in any of these ways, and a router does not. */
const CLIMBS = /(?:[/\\]|%2f|%5c)(?:\.|%2e){2}(?:[/\\]|%2f|%5c|$)/i;

/** The same request, which stops a function that reads what routing and parsing will provide. */
class WaryRequest extends LazyEarlyRequest {
  override read(field: string | symbol): unknown {
    if (field === 'body' || field === 'params' || field === 'handler') return LATER;
    const value = super.read(field);
    return field === 'path' && CLIMBS.test(value as string) ? LATER : value;
  }
}
