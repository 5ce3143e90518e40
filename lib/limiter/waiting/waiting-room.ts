import { LONGEST_TIMER_MS } from '../../core/background.js';
import { andThen, type Pending } from '../../core/maybe-promise.js';
import { sharedListener } from '../../core/shared-listener.js';
import type { RuleClaim } from '../../policy/rule.js';
import { isRefused, SLOT_WAIT_MS } from '../../stores/claim.js';
import { hasId } from '../../stores/holds/quota-claim.js';
import type { Store } from '../../stores/store.js';
import { leadOf } from '../decision.js';
import { Line, lineIdOf, type Wait, Waiter } from './line.js';

const MAX_LINE_LENGTH = 10_000;

const WAITING = true;

const whenAborted = sharedListener<AbortSignal>((signal, listener) =>
  signal.addEventListener('abort', listener, { once: true }),
);

const canEverFit = ({ cost, limit, rule }: RuleClaim): boolean => cost <= limit || rule.dryRun;

/**
 * The lines of this process. A line forms behind a refusal, and a call stands in one at a time: that
 * of the limit which holds it up. So a caller who waits for a limit of their own delays nobody on a
 * limit that all share.
 *
 * When the first call of a line has to wait for a second limit, it moves to that limit's line. If
 * all behind it need that limit too, they stay where they are until it has had its try.
 */
export class WaitingRoom {
  private readonly lines = new Map<string, Line>();
  private readonly waiters = new Set<Waiter>();
  /** The lines whose first call may be able to go. */
  private readonly changed = new Set<Line>();
  /** The calls that have given way to a second line since they were last refused. */
  private readonly yielded = new WeakSet<Waiter>();
  private isAdvancing = false;
  private tickets = 0;
  private isClosed = false;

  constructor(private readonly run: Store['run']) {}

  get isEmpty(): boolean {
    return this.lines.size === 0;
  }

  /** Charges the claims once they fit. If the wait ends first, they hold a refusal. */
  charge(claims: readonly RuleClaim[], wait: Wait): Pending {
    if (this.isEmpty || !claims.some(hasId)) return this.enter(claims, wait, false);
    // An id that the store knows takes no room on its quotas, so it has no turn to wait for.
    return andThen(this.run('peek', claims), () =>
      this.enter(
        claims,
        wait,
        claims.some(({ isRepeat }) => isRepeat),
      ),
    ) as Pending;
  }

  /** Something was given back to these keys, so whoever waits for them may fit now. */
  wake(claims: readonly RuleClaim[]): void {
    for (const claim of claims) {
      const line = this.lines.get(lineIdOf(claim));
      if (!line) continue;
      line.wakeUps++;
      this.changed.add(line);
    }
    this.advance();
  }

  /** Ends every wait, so that none keeps a closing app alive. */
  close(): void {
    this.isClosed = true;
    for (const waiter of this.waiters) waiter.deadline = 0;
    for (const waiter of this.waiters) this.onDeadline(waiter);
  }

  private enter(claims: readonly RuleClaim[], wait: Wait, passesLines: boolean): Pending {
    wait.signal?.throwIfAborted();
    // A call that is willing to wait has not been refused yet, so it starts no block.
    for (const claim of claims) claim.blockMs = 0;
    const ticket = ++this.tickets;
    const deadline = this.isClosed ? 0 : performance.now() + wait.maxWaitMs;

    if (!passesLines && this.lines.size > 0 && claims.every(canEverFit)) {
      const waiter = new Waiter(claims, wait, ticket, deadline);
      const line = this.longestLine(
        waiter,
        ({ queue }) => (queue.first?.priority ?? -Infinity) >= wait.priority,
      );
      if (line) return this.enrol(waiter, () => this.join(waiter, line));
    }
    const waitIfRefused = (): Pending => {
      if (!isRefused(claims)) return;
      const waiter = new Waiter(claims, wait, ticket, deadline);
      return this.enrol(waiter, () => this.onRefusal(waiter));
    };
    const asking = this.run('charge', claims, WAITING);
    return asking ? asking.then(waitIfRefused) : waitIfRefused();
  }

  private enrol(waiter: Waiter, place: () => void): Promise<unknown> {
    const { signal } = waiter.wait;
    const stopWatching = signal && whenAborted(signal, () => this.onAbort(waiter));
    let timer: NodeJS.Timeout;
    const watchDeadline = (): void => {
      const { patienceMs } = waiter;
      const then = patienceMs > LONGEST_TIMER_MS ? watchDeadline : () => this.onDeadline(waiter);
      timer = setTimeout(then, Math.min(Math.max(patienceMs, 0), LONGEST_TIMER_MS));
    };
    watchDeadline();
    waiter.stopTimers = () => {
      clearTimeout(timer);
      stopWatching?.();
    };
    this.waiters.add(waiter);
    place();
    this.advance();
    return waiter.done;
  }

  /** Lets each changed line go on. The memory store answers at once, so this must not recurse. */
  private advance(): void {
    if (this.isAdvancing) return;
    this.isAdvancing = true;
    try {
      for (const line of this.changed) {
        this.changed.delete(line);
        this.advanceFirst(line);
      }
    } finally {
      this.isAdvancing = false;
    }
  }

  private advanceFirst(line: Line): void {
    const { first } = line.queue;
    if (first?.isAsleep) return this.setAlarm(line, first);
    line.stopAlarm();
    if (line.size === 0 && this.lines.get(line.id) === line) this.lines.delete(line.id);
    if (!first || !line.letsAsk(first)) return;
    const { heldBy } = line;
    if (heldBy?.line && first.priority <= heldBy.priority && line.dependsOn(heldBy.line)) return;

    const ahead = this.longestLine(first, (other) => {
      const priority = other === line || other.heldBy ? undefined : other.queue.first?.priority;
      if (priority === undefined) return false;
      return priority > first.priority || (priority === first.priority && !this.yielded.has(first));
    });
    if (!ahead) return this.ask(first, line);
    this.yielded.add(first);
    this.join(first, ahead);
  }

  private setAlarm(line: Line, waiter: Waiter): void {
    if (line.alarm?.waiter === waiter) return;
    line.stopAlarm();
    const ring = (): void => {
      waiter.refusedAtWakeUp = -1;
      this.changed.add(line);
      this.advance();
    };
    const delayMs = Math.max(Math.ceil(waiter.dueAt - performance.now()), 0);
    line.alarm = { waiter, timer: setTimeout(ring, Math.min(delayMs, LONGEST_TIMER_MS)) };
  }

  private ask(waiter: Waiter, line: Line): void {
    const { wakeUps } = line;
    const onAnswer = (): void => {
      if (isRefused(waiter.claims)) this.onRefusal(waiter, wakeUps);
      else {
        line.noteAdmission(waiter);
        this.dismiss(waiter).resolve();
      }
      this.advance();
    };
    const onError = (error: unknown): void => {
      this.dismiss(waiter).reject(error);
      this.advance();
    };
    this.releaseHeldLine(waiter);
    line.stopAlarm();
    line.startAsking(waiter);
    this.changed.add(line);
    try {
      const asking = this.run('charge', waiter.claims, WAITING);
      if (asking) asking.then(onAnswer, onError);
      else onAnswer();
    } catch (error) {
      onError(error);
    }
  }

  /** @param wakeUps Those of its line when it asked, since a later one may not be in the answer. */
  private onRefusal(waiter: Waiter, wakeUps?: number): void {
    const { signal } = waiter.wait;
    waiter.line?.noteRefusal();
    if (signal?.aborted) return this.dismiss(waiter).reject(signal.reason);
    if (waiter.patienceMs <= 0 || this.isClosed) return this.giveUp(waiter);

    const claim = leadOf(waiter.claims) as RuleClaim;
    const id = lineIdOf(claim);
    const line = this.lines.get(id) ?? new Line(id);
    this.lines.set(id, line);
    const stays = line === waiter.line;
    if (stays) line.putBack(waiter);
    else this.join(waiter, line);
    this.changed.add(line);
    this.yielded.delete(waiter);
    waiter.dueAt = performance.now() + claim.retryAfterMs;
    waiter.refusedAtWakeUp = (stays ? wakeUps : undefined) ?? line.wakeUps;
    if (!waiter.isHopeless) return;
    // What the app gives back before it next awaits still counts.
    void Promise.resolve().then(() => {
      if (waiter.isAsleep && waiter.isHopeless) this.giveUp(waiter);
      this.advance();
    });
  }

  private join(waiter: Waiter, line: Line): void {
    const from = waiter.line;
    this.leaveLine(waiter, true);
    waiter.refusedAtWakeUp = -1;
    line.add(waiter);
    this.changed.add(line);
    // A line never waits for one that is waiting itself, so no two can wait for each other.
    if (from && !line.heldBy) {
      from.heldBy = waiter;
      waiter.heldLine = from;
    }
    if (line.queue.size > MAX_LINE_LENGTH) this.turnAway(line.queue.mostExpendable as Waiter);
  }

  private onAbort(waiter: Waiter): void {
    // One that is asking learns of it with its answer, which may be that it has been charged.
    if (!waiter.line?.asking.has(waiter)) this.dismiss(waiter).reject(waiter.wait.signal?.reason);
    this.advance();
  }

  private onDeadline(waiter: Waiter): void {
    const { line } = waiter;
    waiter.deadline = 0;
    if (!line || line.asking.has(waiter)) return;
    if (line.queue.first === waiter) this.ask(waiter, line);
    else this.turnAway(waiter);
    this.advance();
  }

  /** Lets a refusal by the store stand. Only now may it start a block. */
  private giveUp(waiter: Waiter): void {
    const { claims, wait } = this.dismiss(waiter);
    for (const claim of claims) claim.blockMs = wait.neverBlocks ? 0 : claim.rule.blockMs;
    const blocks = claims.some(({ blockMs }) => blockMs > 0);
    waiter.resolve(blocks && (async () => this.run('charge', claims))());
  }

  /** Refuses a call that never had its turn, with the wait of the call at the front. */
  private turnAway(waiter: Waiter): void {
    const line = waiter.line as Line;
    const claim = line.claimOf(waiter);
    const { dueAt } = line.heldBy ?? (line.queue.first as Waiter);
    const waitMs = claim.rule.holdsSlots ? SLOT_WAIT_MS : Math.ceil(dueAt - performance.now());
    const describe = async (): Promise<void> => {
      await this.run('peek', waiter.claims);
      claim.retryAfterMs = Math.max(claim.retryAfterMs, waitMs, 1);
    };
    this.dismiss(waiter).resolve(describe());
  }

  private dismiss(waiter: Waiter): Waiter {
    this.leaveLine(waiter, false);
    this.waiters.delete(waiter);
    waiter.stopTimers?.();
    return waiter;
  }

  private leaveLine(waiter: Waiter, hasHadTurn: boolean): void {
    this.releaseHeldLine(waiter);
    const { line } = waiter;
    line?.remove(waiter, hasHadTurn);
    if (line) this.changed.add(line);
  }

  private releaseHeldLine(waiter: Waiter): void {
    const { heldLine } = waiter;
    waiter.heldLine = undefined;
    if (heldLine?.heldBy !== waiter) return;
    heldLine.heldBy = undefined;
    this.changed.add(heldLine);
  }

  private longestLine({ needs }: Waiter, isInTheWay: (line: Line) => boolean): Line | undefined {
    let longest: Line | undefined;
    for (const id of needs.keys()) {
      const line = this.lines.get(id);
      if (line && isInTheWay(line) && line.size > (longest?.size ?? 0)) longest = line;
    }
    return longest;
  }
}
