import { RequestMethod } from '@nestjs/common';
import { CompiledPolicy, type Resolvable } from '../../policy/compiled-policy.js';
import { SharedStore } from '../../stores/shared/shared-store.js';
import { metadataOf, NEST } from '../internals/framework.js';
import type { Runtime } from '../runtime.js';
import { ownerOf } from './declarations.js';
import type { Handler } from './handlers.js';
import type { Plan } from './plan.js';

interface Response {
  description?: string;
  headers?: object;
  status?: number;
  type?: unknown;
}

type Responses = Record<string, Response | undefined>;

/** What @nestjs/swagger's compiler plugin infers of a method, where SWC leaves that to run time. */
interface Inferred extends Response {
  responses?: Response[];
}

type Compiled = Function & {
  [NEST.apiPluginMetadata]?: () => Record<string, Inferred | undefined>;
};

const RETRY_HEADERS = {
  'Retry-After': 'Seconds to wait. Absent when waiting cannot help.',
  'retry-after-ms': 'The same wait in milliseconds.',
  'x-should-retry': '"false" when waiting cannot help, or would take over a minute.',
};

const REFUSAL = errorResponse(429, 'Too Many Requests', 'A rate limit refused the request.', {
  code: { type: 'string', enum: ['RATE_LIMITED', 'COST_EXCEEDS_LIMIT', 'QUOTA_EXHAUSTED'] },
  violated: { type: 'array', items: { type: 'string' } },
  retryAfterMs: { type: 'integer', nullable: true },
});

const UNAVAILABLE = errorResponse(
  503,
  'Service Unavailable',
  'The rate limit store is unavailable.',
);

/** It is JSON whatever else the route produces. */
function errorResponse(status: number, error: string, description: string, more?: object): object {
  const properties = {
    statusCode: { type: 'integer', enum: [status] },
    error: { type: 'string', enum: [error] },
    message: { type: 'string' },
    ...more,
  };
  const schema = { type: 'object', required: Object.keys(properties), properties };
  return { description, content: { 'application/json': { schema } } };
}

/** What the app itself declared. Metadata outlives an app, and the next may have other limits. */
const declared = new WeakMap<Function, Responses | undefined>();

export function undocument({ callback }: Handler): void {
  if (declared.has(callback))
    Reflect.defineMetadata(NEST.apiResponses, declared.get(callback), callback);
}

/** Leaves each route's 429, 503 and headers where @nestjs/swagger looks, if the app ever loads that. */
export function documentRoutes(
  handlers: readonly Handler[],
  plans: readonly Plan[],
  runtime: Runtime,
): void {
  const { enabled, beforeRouting, headers, engine } = runtime;
  if (!enabled) return;
  const itemsByHandler = new Map(plans.map(({ handler, items }) => [handler, items]));
  for (const handler of handlers) {
    if (handler.transport !== 'http') continue;
    const items = [...(beforeRouting?.items ?? []), ...(itemsByHandler.get(handler) ?? [])];
    const descriptions = items.some(mayRefuse) ? headers.descriptions : undefined;
    const mayBeUnavailable = engine.store instanceof SharedStore && items.some(needsStore);
    if (!descriptions && !mayBeUnavailable) continue;
    const { callback } = handler;
    if (!declared.has(callback)) declared.set(callback, metadataOf(NEST.apiResponses, callback));
    const responses = lazily(() => withLimits(handler, descriptions, mayBeUnavailable));
    Reflect.defineMetadata(NEST.apiResponses, responses, callback);
  }
}

function mayRefuse(item: Resolvable): boolean {
  return item instanceof CompiledPolicy || item.amount !== Infinity;
}

/** Even under `'local'`, a store that is up but too slow for a call is not bypassed. */
function needsStore(item: Resolvable): boolean {
  // A function may return a quota, which denies whatever the module says.
  if (item instanceof CompiledPolicy) return !item.scope.dryRun;
  return !item.dryRun && item.onStoreError !== 'allow';
}

/** @param descriptions The headers of a limit that can refuse, by name. Absent if none can. */
function withLimits(
  handler: Handler,
  descriptions: Record<string, string> | undefined,
  mayBeUnavailable: boolean,
): Responses {
  const own = declared.get(handler.callback) ?? assumedResponses(handler);
  const adding = (response: Response | undefined, headers: Record<string, string>): Response => ({
    ...response,
    headers: { ...headersOf(headers), ...response?.headers },
  });
  const ofClass = metadataOf<Responses>(NEST.apiResponses, handler.type);
  const responses = { ...own };
  if (mayBeUnavailable) responses[503] ??= ofClass?.[503] ?? UNAVAILABLE;
  if (!descriptions) return responses;
  for (const status of Object.keys(own)) {
    if (status.startsWith('2')) responses[status] = adding(own[status], descriptions);
  }
  const refusal = own[429] ?? ofClass?.[429] ?? REFUSAL;
  return { ...responses, 429: adding(refusal, { ...RETRY_HEADERS, ...descriptions }) };
}

/** What Swagger shows for a route that declares no response, and would drop once it has a 429. */
function assumedResponses({ type, method, callback }: Handler): Responses {
  const isPost = metadataOf(NEST.httpMethod, callback) === RequestMethod.POST;
  const usual = metadataOf<number>(NEST.httpCode, callback) ?? (isPost ? 201 : 200);
  const owner = ownerOf(type, method)?.constructor as Compiled | undefined;
  const inferred = owner?.[NEST.apiPluginMetadata]?.()[method];
  const { status = usual, type: body, responses = [] } = inferred ?? {};
  return Object.fromEntries(
    [{ status, type: body }, ...responses].map(({ status, type, description = '' }: Response) => [
      status,
      { description, type: [type].flat()[0], isArray: Array.isArray(type) },
    ]),
  );
}

/** An app loads the plugin's metadata after start-up, so nothing is worked out until Swagger reads. */
function lazily(make: () => Responses): Responses {
  return new Proxy<Responses>(
    {},
    {
      ownKeys: () => Object.keys(make()),
      get: (_target, status) => Reflect.get(make(), status),
      getOwnPropertyDescriptor: (_target, status) =>
        Reflect.getOwnPropertyDescriptor(make(), status),
    },
  );
}

function headersOf(descriptions: Record<string, string>): object {
  return Object.fromEntries(
    Object.entries(descriptions).map(([name, description]) => [
      name,
      { description, schema: { type: 'string' } },
    ]),
  );
}
