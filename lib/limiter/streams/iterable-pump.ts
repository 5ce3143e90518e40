import { Readable } from 'node:stream';
import { ReadableStream } from 'node:stream/web';
import type { Ending, Gauge, Pump } from './gauge.js';

type Step = IteratorResult<unknown>;

const DONE: Step = { done: true, value: undefined };

const ignore = (): void => {};

export function isAsyncIterable(value: unknown): value is AsyncIterable<unknown> {
  return (
    typeof (value as Partial<AsyncIterable<unknown>> | undefined)?.[Symbol.asyncIterator] ===
    'function'
  );
}

/** It is no generator, whose `return` would wait behind a read that a silent source never answers. */
export class IterablePump implements Pump {
  /** Apart from the pump, so that logging it shows neither the request nor the prompt. */
  readonly items: AsyncIterableIterator<unknown> = {
    [Symbol.asyncIterator]: () => this.items,
    next: () => this.next(),
    return: (value: unknown) => this.return(value),
  };

  private iterator: AsyncIterator<unknown> | undefined;
  /** A read that nobody has asked for yet. */
  private ahead: Promise<Step> | undefined;
  /** The read that is under way, and how to answer it. */
  private reading: Promise<Step> | undefined;
  private answer: (step: Step | Promise<Step>) => void = ignore;
  private isLeft = false;
  /** Set once the gauge has been told of the end. */
  private ending: Promise<unknown> | undefined;
  /** Set once nothing more is read. */
  private closing: Promise<unknown> | undefined;

  constructor(
    private readonly source: AsyncIterable<unknown>,
    private readonly gauge: Gauge,
  ) {
    if (!gauge.signal) return;
    // Anthropic's helper drops the events that come before the first read, and OpenAI's stream cannot
    // be closed until it has been read.
    this.ahead = this.next();
    this.ahead.catch(ignore);
    if (gauge.signal.aborted) this.abort();
    else gauge.signal.addEventListener('abort', this.abort);
  }

  /** Of the same kind as the source, since a platform sends each kind its own way. */
  get stream(): unknown {
    const { source, items } = this;
    if (source instanceof Readable)
      return Readable.from(items, { objectMode: source.readableObjectMode, highWaterMark: 1 });
    return source instanceof ReadableStream ? ReadableStream.from(items) : items;
  }

  get hasStarted(): boolean {
    return this.iterator !== undefined;
  }

  /** An item that is on its way may still carry the usage. */
  leave(): void {
    this.isLeft = true;
    if (!this.reading) void this.end('left');
  }

  private next(): Promise<Step> {
    const { ahead, reading, closing } = this;
    this.ahead = undefined;
    if (ahead) return ahead;
    if (reading) return reading.then(this.next.bind(this), this.next.bind(this));
    if (closing) return closing.then(() => DONE);
    const read = (this.reading = new Promise((resolve) => (this.answer = resolve)));
    try {
      Promise.resolve(this.open().next()).then(this.onStep, this.onError);
    } catch (error) {
      this.onError(error);
    }
    return read;
  }

  private async return(value?: unknown): Promise<Step> {
    this.ahead = undefined;
    this.isLeft = true;
    try {
      return (this.gauge.signal ? this.abort() : await this.open().return?.(value)) ?? DONE;
    } finally {
      await this.close('left');
    }
  }

  private open(): AsyncIterator<unknown> {
    return (this.iterator ??= this.source[Symbol.asyncIterator]());
  }

  private readonly onStep = (step: Step): void => {
    try {
      if (step.done) return void this.close(this.isLeft ? 'left' : 'complete');
      const room = this.ending ? undefined : this.gauge.item(step.value);
      if (room) room.then(() => this.pass(step), this.cut);
      else this.pass(step);
    } catch (error) {
      this.cut(error);
    }
  };

  private pass(step: Step): void {
    if (this.closing) return;
    this.reading = undefined;
    if (this.isLeft) this.leave();
    this.answer(step);
  }

  private readonly onError = (error: unknown): void => void this.close('failed', error);

  private readonly cut = (error: unknown): void => this.stop('cut', error);

  private readonly abort = (): void => this.stop('left');

  private stop(how: Ending['how'], error?: unknown): void {
    if (this.closing) return;
    void this.close(how, error);
    // OpenAI's and Anthropic's streams are generators, which only their controller stops in mid-read.
    const { controller } = this.source as { controller?: unknown };
    if (controller instanceof AbortController) controller.abort();
    new Promise((resolve) => resolve(this.iterator?.return?.())).catch(ignore);
  }

  /** Tells the gauge, and then answers the read that is under way. */
  private close(how: Ending['how'], error?: unknown): Promise<unknown> {
    return (this.closing ??= this.end(how, error).then(() => {
      if (this.reading)
        this.answer(how === 'failed' || how === 'cut' ? Promise.reject(error) : DONE);
      this.reading = undefined;
    }));
  }

  private end(how: Ending['how'], error?: unknown): Promise<unknown> {
    this.gauge.signal?.removeEventListener('abort', this.abort);
    return (this.ending ??= Promise.resolve(
      this.gauge.end({ how, error, isReading: !!this.reading }),
    ));
  }
}
