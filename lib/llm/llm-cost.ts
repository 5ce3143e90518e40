import { isObservable, type Observable } from 'rxjs';
import { invalid } from '../core/bounds.js';
import {
  isRecord,
  optionalReader,
  readFields,
  readFlag,
  readFunction,
  readWhole,
} from '../core/loose-input.js';
import {
  CHECK,
  METER,
  type Metering,
  OpenReservation,
  type Reservation,
} from '../limiter/charge/reservation.js';
import { isAsyncIterable, IterablePump } from '../limiter/streams/iterable-pump.js';
import { ObservablePump } from '../limiter/streams/observable-pump.js';
import { logFault, logger, LogThrottle } from '../log.js';
import type { RateLimitRequest, RequestBody } from '../policy/request.js';
import { estimateUsage } from './estimate.js';
import { Meter, type MeterTerms } from './meter.js';
import { type LlmAmounts, type LlmPrice, Pricing, zeroed } from './pricing.js';
import { isErrorStatus } from './provider-error.js';
import { isCount, MAX_TOKENS } from './readers/reader.js';
import type { LlmUsage } from './usage.js';

/** How an {@link LlmCost} estimates, prices and meters. */
export interface LlmCostOptions<Body = RequestBody> {
  /**
   * Gives what the handler will send to the provider. `@TokenCost` needs it. A gateway that passes
   * the body on writes `({ body }) => body`. It may be async.
   */
  request?: (request: RateLimitRequest<Body>) => unknown;
  /**
   * Gives the cost in further units, as in `{ microdollars }`, or undefined for a model that has no
   * price. A request for such a model gets a 400. It may be async.
   */
  price?: (usage: LlmUsage, request?: RateLimitRequest<Body>) => LlmPrice | PromiseLike<LlmPrice>;
  /**
   * The model's tokenizer. Without one, input counts a token for each UTF-8 byte, and a stream a
   * token for each item that has text.
   */
  countTokens?: (text: string) => number;
  /** The output to reserve for a request that sets no maximum. Defaults to 4,096. */
  defaultOutput?: number | string;
  /**
   * Charges no tokens when the provider answers with an error status before any output. It is only
   * for a handler that makes exactly one call, since earlier calls would go unpaid.
   */
  refundErrors?: boolean;
  /**
   * Pays as it goes: from a stream's first item, only its output so far and this much more stay
   * reserved. It is for models that stream all that they generate, so a function of the provider's
   * request may give undefined for the others. It needs `countTokens`.
   */
  reserveAhead?: number | string | ((providerRequest: RequestBody) => number | undefined);
}

const OPTIONS = [
  'request',
  'price',
  'countTokens',
  'defaultOutput',
  'refundErrors',
  'reserveAhead',
];
const GENERAL_ADVICE =
  "Return the provider's own reply or stream, or give it to track() before you map it";

/** What was reserved for a request, and why. */
type Quote = MeterTerms & { providerRequest: unknown; cost?: LlmAmounts };

/**
 * The cost of calls to a language model, in the units `tokens`, `input` and `output`, and those
 * that `price` gives. As `@TokenCost(llm)` it reserves the most that a request can use, and settles
 * from the reply or the stream that the handler returns.
 */
export class LlmCost<Body = RequestBody> implements Metering {
  readonly #options: LlmCostOptions<Body>;
  readonly #defaultOutput: number;
  readonly #refundErrors: boolean;
  readonly #quotes = new WeakMap<RateLimitRequest, Quote>();
  readonly #throttle = new LogThrottle();

  constructor(options: LlmCostOptions<Body> = {}) {
    const read = optionalReader(readFields(options, OPTIONS, 'LlmCost'), 'LlmCost');
    for (const name of ['request', 'price', 'countTokens']) read(name, undefined, readFunction);
    this.#defaultOutput = read('defaultOutput', 4096, (value, subject) =>
      readWhole(value, 0, MAX_TOKENS, subject),
    );
    this.#refundErrors = read('refundErrors', false, readFlag);
    if (typeof options.reserveAhead !== 'function') readReserveAhead(options.reserveAhead);
    if (options.reserveAhead !== undefined && !options.countTokens) {
      throw new TypeError(
        'LlmCost: reserveAhead needs countTokens, since a stream that is left pays for what was counted',
      );
    }
    this.#options = { ...options };
  }

  /**
   * The most that a request to a provider can cost, as far as it shows. Reserve this in a job.
   * It rejects with a 400 if the request has no known shape, a bad maximum, or no price.
   *
   * @param request Passed on to `price`.
   */
  async costOf(providerRequest: unknown, request?: RateLimitRequest<Body>): Promise<LlmAmounts> {
    const { pricing, estimate } = this.#quote(providerRequest, request);
    return pricing.costOf([estimate]);
  }

  /**
   * Gives the same items, and settles when the stream ends, fails or is left. It opens the stream at
   * once. A stream that outgrows its budget throws a `RateLimitException`.
   *
   * @param reservation Holds `costOf(providerRequest)`.
   * @throws If the reservation is settled or tracked already.
   */
  track<Item>(
    stream: AsyncIterable<Item>,
    reservation: Reservation,
    providerRequest: unknown,
  ): AsyncIterableIterator<Item>;
  /** Does the same for an Observable, which may be subscribed to once. */
  track<Item>(
    stream: Observable<Item>,
    reservation: Reservation,
    providerRequest: unknown,
  ): Observable<Item>;
  /** Does the same for the promise of a stream, and settles if that rejects. */
  track<Item>(
    stream: PromiseLike<AsyncIterable<Item>>,
    reservation: Reservation,
    providerRequest: unknown,
  ): Promise<AsyncIterableIterator<Item>>;
  /** Settles at a reply's usage, and gives the reply. Given its promise, it settles if that rejects, too. */
  track<Reply>(
    reply: Reply | PromiseLike<Reply>,
    reservation: Reservation,
    providerRequest: unknown,
  ): Promise<Reply>;
  track(result: unknown, reservation: Reservation, providerRequest: unknown): unknown {
    const start = (): Meter => {
      const request = reservation instanceof OpenReservation ? reservation.request : undefined;
      const known = request && this.#quotes.get(request);
      const isKnown = known !== undefined && known.providerRequest === providerRequest;
      return new Meter(isKnown ? known : this.#quote(providerRequest, request), reservation);
    };
    const stream = streamIn(result);
    return stream ? metered(stream, start()) : meteredPromise(result, start);
  }

  /** What `@TokenCost` charges before the handler runs: the cost of what `request` gives. */
  async estimate(request: RateLimitRequest<Body>): Promise<LlmAmounts> {
    this[CHECK]('@TokenCost');
    const quote = this.#quote(await this.#options.request!(request), request);
    quote.cost = await quote.pricing.costOf([quote.estimate]);
    this.#quotes.set(request, quote);
    return quote.cost;
  }

  /** What `@TokenCost` settles at when the handler throws. Undefined keeps the estimate. */
  actualOnError(error: unknown, request: RateLimitRequest<Body>): LlmAmounts | undefined {
    const cost = this.#quotes.get(request)?.cost;
    return this.#refundErrors && cost && isErrorStatus(error) ? zeroed(cost) : undefined;
  }

  /** Lets `@TokenCost` stop start-up if there is no `request`. */
  [CHECK](subject: string): void {
    if (this.#options.request) return;
    throw new TypeError(
      `${subject}: its LlmCost needs the option request, which gives what the handler sends to the provider`,
    );
  }

  /** Lets `@TokenCost` meter what the handler returns. */
  [METER](result: unknown, reservation: Reservation, request: RateLimitRequest): unknown {
    const quote = this.#quotes.get(request);
    // With no quote, no limit took a cost.
    if (!quote) return result;
    const meter = new Meter(quote, reservation);
    const stream = streamIn(result);
    // What is the stream itself stays of its kind.
    if (isAsyncIterable(result)) return new IterablePump(result, meter).stream;
    if (stream) return metered(stream, meter);
    void meter.reply(result);
    return result;
  }

  #quote(providerRequest: unknown, request: RateLimitRequest | undefined): Quote {
    const { price, countTokens, reserveAhead } = this.#options;
    const count = countTokens ? this.#countTokens : byteLength;
    const estimate = estimateUsage(providerRequest, this.#defaultOutput, count);
    return {
      providerRequest,
      estimate,
      pricing: new Pricing(price, estimate.model, request),
      refundErrors: this.#refundErrors,
      countOutput: countTokens ? this.#countTokens : one,
      warnOfNoUsage: this.#warnOfNoUsage,
      reserveAhead: readReserveAhead(
        typeof reserveAhead === 'function' ? reserveAhead(providerRequest) : reserveAhead,
      ),
    };
  }

  readonly #countTokens = (text: string): number => {
    let count: unknown;
    try {
      count = this.#options.countTokens!(text);
    } catch (error) {
      // Tokenizers throw on text such as '<|endoftext|>', which any client can send or ask for.
      if (this.#throttle.allows('countTokens'))
        logFault('LlmCost counted bytes, since countTokens', error);
      return byteLength(text);
    }
    if (isCount(count)) return Math.ceil(count);
    throw invalid('LlmCost: what countTokens gives', 'a number from 0 up', count);
  };

  readonly #warnOfNoUsage = (advice: string = GENERAL_ADVICE): void => {
    if (!this.#throttle.allows(advice)) return;
    logger.warn(`An LLM call completed without its usage, so an estimate was charged. ${advice}`);
  };
}

type Stream = AsyncIterable<unknown> | Observable<unknown>;

/**
 * The stream that a result is or has. Bedrock's reply has its events in `stream`, and the Vercel AI
 * SDK's result in `fullStream`, which makes a new one each time that it is read.
 */
function streamIn(result: unknown): Stream | undefined {
  if (isAsyncIterable(result) || isObservable(result)) return result;
  const inner = isRecord(result) ? (result.fullStream ?? result.stream) : undefined;
  return isAsyncIterable(inner) ? inner : undefined;
}

function metered(stream: Stream, meter: Meter): Stream {
  return isObservable(stream)
    ? new ObservablePump(stream, meter).stream
    : new IterablePump(stream, meter).items;
}

async function meteredPromise(pending: unknown, start: () => Meter): Promise<unknown> {
  const promise = Promise.resolve(pending);
  // If the meter cannot start, nobody else is left to handle the call's rejection.
  promise.catch(() => {});
  const meter = start();
  const result = await promise.catch(async (error: unknown) => {
    await meter.end({ how: 'failed', error });
    throw error;
  });
  const stream = streamIn(result);
  if (stream) return metered(stream, meter);
  await meter.reply(result);
  return result;
}

/** No token is shorter than a byte. */
const byteLength = (text: string): number => Buffer.byteLength(text);
const one = (): number => 1;

function readReserveAhead(value: unknown): number | undefined {
  return value === undefined ? value : readWhole(value, 1, MAX_TOKENS, 'LlmCost: reserveAhead');
}
