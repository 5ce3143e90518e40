import { RequestMethod } from '@nestjs/common';
import type { Handler } from './handlers.js';
import { metadataOf, NEST } from './nest-metadata.js';

type Responses = Record<string, { description?: string; headers?: object } | undefined>;

/** Where @nestjs/swagger's compiler plugin leaves the responses that it infers. */
const PLUGIN_METADATA = '_OPENAPI_METADATA_FACTORY';

const RETRY_HEADERS = {
  'Retry-After': 'Seconds to wait. Absent when waiting cannot help.',
  'retry-after-ms': 'The same wait in milliseconds.',
  'x-should-retry': '"false" when waiting cannot help, or would take over a minute.',
};

const BODY_SCHEMA = {
  type: 'object',
  required: ['statusCode', 'error', 'message', 'code', 'violated', 'retryAfterMs'],
  properties: {
    statusCode: { type: 'integer', enum: [429] },
    error: { type: 'string', enum: ['Too Many Requests'] },
    message: { type: 'string' },
    code: { type: 'string', enum: ['RATE_LIMITED', 'COST_EXCEEDS_LIMIT'] },
    violated: { type: 'array', items: { type: 'string' } },
    retryAfterMs: { type: 'integer', nullable: true },
  },
};

/** What the app itself declared. Metadata outlives an app, and the next may have other limits. */
const declared = new WeakMap<Function, Responses | undefined>();

export function undocument({ callback }: Handler): void {
  if (declared.has(callback))
    Reflect.defineMetadata(NEST.apiResponses, declared.get(callback), callback);
}

/** Leaves a route's 429 and headers where @nestjs/swagger looks, if the app ever loads that. */
export function documentLimits(handler: Handler, descriptions: Record<string, string>): void {
  const { callback } = handler;
  if (!declared.has(callback)) declared.set(callback, metadataOf(NEST.apiResponses, callback));
  const own = declared.get(callback);
  // Swagger assumes a success only for a route that declares no response at all.
  const isPost = metadataOf(NEST.httpMethod, callback) === RequestMethod.POST;
  const assumed = own
    ? undefined
    : String(metadataOf<number>(NEST.httpCode, callback) ?? (isPost ? 201 : 200));
  const responses: Responses = assumed ? { [assumed]: { description: '' } } : { ...own };

  for (const [status, response] of Object.entries(responses)) {
    if (!status.startsWith('2')) continue;
    responses[status] = {
      ...response,
      headers: { ...headersOf(descriptions), ...response?.headers },
    };
  }
  const refusal = {
    description: 'A rate limit refused the request.',
    headers: headersOf({ ...RETRY_HEADERS, ...descriptions }),
    schema: BODY_SCHEMA,
  };
  responses[429] ??= refusal;
  Reflect.defineMetadata(
    NEST.apiResponses,
    yieldingToPlugin(responses, assumed, handler),
    callback,
  );
}

/** The plugin's metadata may be loaded after start-up, and is dropped if a success is declared. */
function yieldingToPlugin(
  responses: Responses,
  assumed: string | undefined,
  { type, method }: Handler,
): Responses {
  const inferred = (): unknown =>
    (type as { [PLUGIN_METADATA]?: () => Record<string, unknown> })[PLUGIN_METADATA]?.()[method];
  const isHidden = (status: string | symbol): boolean =>
    status === assumed && inferred() !== undefined;
  return new Proxy(responses, {
    ownKeys: (target) => Object.keys(target).filter((status) => !isHidden(status)),
    get: (target, status) => (isHidden(status) ? undefined : Reflect.get(target, status)),
  });
}

function headersOf(descriptions: Record<string, string>): object {
  return Object.fromEntries(
    Object.entries(descriptions).map(([name, description]) => [
      name,
      { description, schema: { type: 'string' } },
    ]),
  );
}
