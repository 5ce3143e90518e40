import type { LlmUsage } from './usage.js';

/** One request to a provider, as far as its stream has shown it. */
export class ModelCall {
  /** The provider's latest figures. */
  usage: LlmUsage | undefined = undefined;
  /** Whether `usage` covers the whole call. */
  isFinal = false;
  /** The output by our own count. */
  counted = 0;
  hasStopped = false;
  asksForTools = false;
  items = 0;
  /** For a stream that names its model apart from its usage. */
  model: string | undefined = undefined;
  /** The reader's own notes. */
  fields: Record<string, unknown> | undefined = undefined;
  /** Whether text has come since `usage` did. */
  private hasNewText = false;

  constructor(public id: string | undefined) {}

  get output(): number {
    const reported = this.usage?.output ?? 0;
    return this.isFinal ? reported : Math.max(reported, this.counted);
  }

  count(tokens: number): void {
    this.counted += tokens;
    this.hasNewText = true;
    this.isFinal = false;
  }

  report(usage: LlmUsage, isFinal: boolean): void {
    this.usage = usage;
    this.hasNewText = false;
    // A report of no output, after text was seen, has left the output out.
    this.isFinal = isFinal && (usage.output > 0 || this.counted === 0);
  }

  askForTools(): void {
    this.asksForTools = true;
  }

  stop(asksForTools: boolean = this.asksForTools): void {
    this.hasStopped = true;
    this.asksForTools = asksForTools;
  }

  /** In a stream that has completed, a report that no text followed was the last. */
  complete(): void {
    this.isFinal ||= this.counted > 0 && !this.hasNewText && (this.usage?.output ?? 0) > 0;
  }
}

/** The calls in one stream. Readers write to it, and each write takes constant time. */
export class CallLog {
  readonly calls: ModelCall[] = [];
  /** The input that has been reported, over all calls. */
  input = 0;
  /** The output so far, over all calls. */
  output = 0;
  /** The stream has shown an error or an abort as an item, and may still end as if complete. */
  failure: { error: unknown } | undefined;

  private current: ModelCall | undefined;
  private byId: Map<string, ModelCall> | undefined;

  constructor(private readonly countText: (text: string) => number) {}

  /** Whether the current call has its final usage. */
  get isFinal(): boolean {
    return this.current?.isFinal === true;
  }

  /** Whether the current call has given its reason for stopping. */
  get hasStopped(): boolean {
    return this.current?.hasStopped === true;
  }

  /** Whether the current call is a later step of a tool loop, which goes on. */
  get isInLoop(): boolean {
    return this.calls.length > 1 && this.current?.asksForTools === true;
  }

  /** Whether the current call's input is still missing from `input`. */
  get lacksInput(): boolean {
    return this.current !== undefined && !this.current.usage?.input;
  }

  /** Makes the call with this id the current one, or stays with the current one if there is no id. */
  enter(id?: unknown): ModelCall {
    let call = this.current;
    if (typeof id === 'string' && id !== '' && id !== call?.id) {
      this.byId ??= new Map();
      const isUnnamed = call !== undefined && call.id === undefined && !call.isFinal;
      call = this.byId.get(id) ?? (isUnnamed ? call! : this.begin());
      call.id = id;
      this.byId.set(id, call);
    }
    this.current = call ??= this.begin();
    call.items++;
    return call;
  }

  /** The next item belongs to a new call, even if it has the same id. */
  endCall(): void {
    if (this.current?.id !== undefined) this.byId?.delete(this.current.id);
    this.current = undefined;
  }

  addText(text: string): void {
    if (text === '') return;
    const call = this.current!;
    const before = call.output;
    call.count(this.countText(text));
    this.output += call.output - before;
  }

  /** Notes the provider's totals for the current call, if there are any. */
  report(usage: LlmUsage | undefined, isFinal: boolean): void {
    if (!usage) return;
    const call = this.current!;
    const before = call.output;
    this.input += usage.input - (call.usage?.input ?? 0);
    call.report(usage, isFinal);
    this.output += call.output - before;
  }

  fail(error: unknown): void {
    this.failure ??= { error };
  }

  private begin(): ModelCall {
    const call = new ModelCall(undefined);
    this.calls.push(call);
    return call;
  }
}
