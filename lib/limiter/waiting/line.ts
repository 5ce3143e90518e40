import { storedKey } from '../../core/keyspace/stored-key.js';
import type { RuleClaim } from '../../policy/rule.js';
import { FairQueue, type Queued } from './fair-queue.js';

/** How a call is willing to wait. */
export interface Wait {
  readonly maxWaitMs: number;
  readonly signal: AbortSignal | undefined;
  readonly priority: number;
  readonly tenant: string;
  /** True for a running stream's extension, whose refusal is no reason for a block. */
  readonly neverBlocks?: boolean;
}

/** Names the line for one key of one limit. */
export function lineIdOf({ budget, key }: RuleClaim): string {
  return budget.id + storedKey(key);
}

/** One call that waits for its cost to fit. */
export class Waiter implements Queued {
  readonly priority: number;
  readonly tenant: string;
  /** Its claims on enforced limits, by the id of their line. */
  readonly needs = new Map<string, RuleClaim>();
  readonly done: Promise<unknown>;
  resolve!: (lastStep?: unknown) => void;
  reject!: (reason: unknown) => void;

  /** Absent once it is done. */
  line: Line | undefined;
  /** The line that it came from, which waits until it has had its try. */
  heldLine: Line | undefined;
  /** When its last refusal said that it would fit, by `performance.now()`. */
  dueAt = 0;
  /** Its line's count of wake-ups at that refusal. A later one makes the refusal out of date. */
  refusedAtWakeUp = -1;
  stopTimers: (() => void) | undefined;

  /** @param deadline By `performance.now()`. */
  constructor(
    readonly claims: readonly RuleClaim[],
    readonly wait: Wait,
    readonly ticket: number,
    public deadline: number,
  ) {
    this.priority = wait.priority;
    this.tenant = wait.tenant;
    for (const claim of claims) if (!claim.rule.dryRun) this.needs.set(lineIdOf(claim), claim);
    this.done = new Promise((resolve, reject) => {
      this.resolve = resolve;
      this.reject = reject;
    });
  }

  get patienceMs(): number {
    return Math.ceil(this.deadline - performance.now());
  }

  /** Whether asking the store again now would be of no use. */
  get isAsleep(): boolean {
    const isCurrent = this.refusedAtWakeUp === this.line?.wakeUps && !this.line.asking.has(this);
    return isCurrent && this.dueAt > performance.now();
  }

  /** After a refusal. The wait for a slot or a hold is only a hint, so it is no reason to give up early. */
  get isHopeless(): boolean {
    const { patienceMs } = this;
    return [...this.needs.values()].some(
      ({ retryAfterMs, waitsForCalls }) => retryAfterMs > patienceMs && !waitsForCalls,
    );
  }
}

/** The calls that wait for one key of one limit. */
export class Line {
  readonly queue = new FairQueue<Waiter>();
  /** Its calls that have left the queue to ask the store, and have no answer yet. */
  readonly asking = new Set<Waiter>();
  /** How often something was given back to its key. */
  wakeUps = 0;
  /** Its former first call, which now stands in the line of another limit. */
  heldBy: Waiter | undefined;
  /** Ends the sleep of the first call. */
  alarm: { waiter: Waiter; timer: NodeJS.Timeout } | undefined;

  /** How many of its calls need each limit. */
  private readonly demand = new Map<string, number>();
  /** What the store last had left of some limits, less what has been asked for since. */
  private room: Map<string, number> | undefined;

  constructor(readonly id: string) {}

  get size(): number {
    return this.queue.size + this.asking.size;
  }

  claimOf(waiter: Waiter): RuleClaim {
    return waiter.needs.get(this.id) as RuleClaim;
  }

  /** Whether all of its calls need that line's limit too, so that none could go without it. */
  dependsOn({ id }: Line): boolean {
    return (this.demand.get(id) ?? 0) === this.size;
  }

  /** Whether a call should ask now: alone, or beside others if there is known to be room for all. */
  letsAsk({ needs }: Waiter): boolean {
    const { room } = this;
    if (this.asking.size === 0) return true;
    return !!room && [...needs].every(([id, { cost }]) => cost <= (room.get(id) ?? Infinity));
  }

  add(waiter: Waiter): void {
    waiter.line = this;
    this.queue.add(waiter);
    this.countDemand(waiter, 1);
  }

  startAsking(waiter: Waiter): void {
    this.asking.add(waiter);
    this.queue.serve(waiter, this.claimOf(waiter).cost);
    for (const [id, { cost }] of waiter.needs) {
      const left = this.room?.get(id);
      if (left !== undefined) this.room?.set(id, left - cost);
    }
  }

  noteAdmission({ needs }: Waiter): void {
    if (this.asking.size > 1) return;
    this.room = new Map([...needs].map(([id, { remaining }]) => [id, remaining]));
  }

  noteRefusal(): void {
    this.room = undefined;
  }

  /** Gives a call that was refused its place again. */
  putBack(waiter: Waiter): void {
    this.asking.delete(waiter);
    this.queue.putBack(waiter, this.claimOf(waiter).cost);
  }

  /** @param hasHadTurn Whether its cost counts against its tenant. */
  remove(waiter: Waiter, hasHadTurn: boolean): void {
    const isQueued = !this.asking.delete(waiter);
    if (isQueued && hasHadTurn) this.queue.serve(waiter, this.claimOf(waiter).cost);
    else if (isQueued) this.queue.remove(waiter);
    waiter.line = undefined;
    this.countDemand(waiter, -1);
  }

  stopAlarm(): void {
    clearTimeout(this.alarm?.timer);
    this.alarm = undefined;
  }

  private countDemand({ needs }: Waiter, change: number): void {
    for (const id of needs.keys()) {
      const count = (this.demand.get(id) ?? 0) + change;
      if (count === 0) this.demand.delete(id);
      else this.demand.set(id, count);
    }
  }
}
