import {
  type PoolOptions,
  type PoolRunnerInitializer,
  type PoolWorker,
  ThreadsPoolWorker,
  type WorkerRequest,
} from 'vitest/node';

/** What tests leave behind adds up, so a thread is replaced after this many runs. */
const RUNS_PER_THREAD = 100;

type Listener = (message: unknown) => void;

interface Thread {
  worker: ThreadsPoolWorker;
  runs: number;
}

let idle: Thread | undefined;

/**
 * Vitest starts a thread for each run, and loading Nest into it takes ten times as long as killing
 * most mutants does. Stryker switches mutants at run time, so one thread can serve many runs.
 */
class KeptThread implements PoolWorker {
  readonly name = keptThread.name;

  private readonly thread: Thread;
  /** A mutant in a module's top-level code needs that module loaded anew, and leaves it spoilt. */
  private readonly isStatic: boolean;
  private readonly listeners: [event: string, listener: Listener][] = [];
  private settings = {};

  constructor(options: PoolOptions) {
    const provided: Record<string, unknown> = options.project.getProvidedContext();
    this.isStatic = provided.mutantActivation === 'static';
    this.thread = (!this.isStatic && idle) || { worker: new ThreadsPoolWorker(options), runs: 0 };
    if (this.thread === idle) idle = undefined;
  }

  async start() {
    if (this.thread.runs === 0) await this.thread.worker.start();
  }

  async stop() {
    for (const [event, listener] of this.listeners) this.off(event, listener);
    if (idle || this.isStatic || ++this.thread.runs === RUNS_PER_THREAD)
      await this.thread.worker.stop();
    else idle = this.thread;
  }

  /** The thread hears of one start and no stop. Each run brings its own choice of tests. */
  send(message: WorkerRequest) {
    const { worker, runs } = this.thread;
    if (message.type === 'start') this.settings = { config: message.context.config };
    if (message.type === 'start' && runs > 0) this.answer('started');
    else if (message.type === 'stop') this.answer('stopped');
    else if (message.type !== 'run') worker.send(message);
    else worker.send({ ...message, context: { ...message.context, ...this.settings } });
  }

  on(event: string, listener: Listener) {
    this.listeners.push([event, listener]);
    this.thread.worker.on(event, listener);
  }

  off(event: string, listener: Listener) {
    this.thread.worker.off(event, listener);
  }

  deserialize(data: unknown) {
    return data;
  }

  private answer(type: string) {
    for (const [event, listener] of this.listeners) {
      if (event === 'message') listener({ type, __vitest_worker_response__: true });
    }
  }
}

export const keptThread: PoolRunnerInitializer = {
  name: 'kept-thread',
  createPoolWorker: (options) => new KeptThread(options),
};
