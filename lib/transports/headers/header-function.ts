import { validateHeaderName } from 'node:http';
import { invalid, show } from '../../core/bounds.js';
import { isRecord } from '../../core/loose-input.js';
import type { Decision } from '../../limiter/decision.js';
import { EarlyRequest, known, LATER, type View } from '../../policy/early-request.js';
import type { RateLimitRequest } from '../../policy/request.js';
import type { HeaderTarget } from '../transport.js';

/**
 * Returns headers of the app's own, by name. It cannot be async. The decision has only the limits
 * that headers show: no dry run, and none that is `Infinity`. An undefined value is left out.
 */
export type HeaderFunction = (
  decision: Decision,
  request: RateLimitRequest,
) => Record<string, string | number | undefined>;

/** These would make the response unreadable, be an error on HTTP/2, or replace the app's cookies. */
const RESERVED =
  /^(?:content-(?:length|encoding|type)|transfer-encoding|trailer|te|upgrade|(?:proxy-)?connection|keep-alive|http2-settings|set-cookie)$/i;

/** By default nginx has 4 KB for all of a response's headers. */
const LONGEST_HEADER = 2048;

/** Writes what the functions in the `headers` option return. No fault of theirs reaches a response. */
export class HeaderFunctions {
  private readonly written = new WeakMap<HeaderTarget, string[]>();

  constructor(
    private readonly functions: readonly HeaderFunction[],
    private readonly onFault: (where: string, error: unknown) => void,
  ) {}

  /** Returns false if a function has to be asked again after the app's guards. */
  write(decision: Decision, view: View, response: HeaderTarget): boolean {
    // A request that is refused gets no further.
    const request = decision.allowed ? view : (known(view) as View);
    const names: string[] = [];
    this.written.set(response, names);
    let isComplete = true;
    for (const [index, headersFor] of this.functions.entries()) {
      const fail = (error: unknown): void =>
        this.onFault(`Function ${index + 1} of the headers option`, error);
      try {
        const headers = EarlyRequest.ask((asked) => headersFor(decision, asked), request);
        if (headers === LATER) isComplete = false;
        else names.push(...setAll(entriesOf(headers), response, fail));
      } catch (error) {
        fail(error);
      }
    }
    return isComplete;
  }

  remove(response: HeaderTarget): void {
    for (const name of this.written.get(response) ?? []) response.removeHeader(name);
  }
}

function entriesOf(headers: unknown): [string, unknown][] {
  if (headers instanceof Promise) {
    headers.catch(() => {});
    throw new TypeError('It returned a promise, but it cannot be async');
  }
  if (!isRecord(headers) || Symbol.iterator in headers)
    throw invalid('Its result', 'a plain object of headers by name, with {} for none', headers);
  return Object.entries(headers);
}

/** Returns the names that were set. One bad header does not cost the others. */
function setAll(
  entries: [string, unknown][],
  response: HeaderTarget,
  fail: (error: unknown) => void,
): string[] {
  return entries.flatMap(([name, value]) => {
    if (value === undefined || value === null || value === Infinity) return [];
    try {
      response.setHeader(name, textOf(name, value));
      return [name];
    } catch (error) {
      fail(error);
      return [];
    }
  });
}

function textOf(name: string, value: unknown): string {
  validateHeaderName(name);
  const header = `The header ${show(name)}`;
  if (RESERVED.test(name)) throw new TypeError(`${header} is not the limiter's to set`);
  if (typeof value !== 'string' && typeof value !== 'bigint' && !Number.isFinite(value))
    throw invalid(header, 'a string or a number', value);
  const given = String(value).slice(0, LONGEST_HEADER);
  const text = given.toWellFormed().replaceAll(/[^ -~]+/g, encodeURIComponent);
  if (name.length + text.length <= LONGEST_HEADER) return text;
  throw new RangeError(`${header} is longer than ${LONGEST_HEADER} bytes`);
}
