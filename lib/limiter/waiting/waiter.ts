import { LONGEST_TIMER_MS } from '../../core/background.js';
import { sharedListener } from '../../core/shared-listener.js';
import type { RuleClaim } from '../../policy/rule-claim.js';
import { isRefused, SLOT_WAIT_MS, type Verdict } from '../../stores/store.js';
import { leadOf } from '../decision.js';
import { forecast, refusedBy } from './forecast.js';
import type { InLine, Line } from './line.js';
import type { WaitingRoom } from './waiting-room.js';

const MAX_LINE_LENGTH = 10_000;

const whenAborted = sharedListener<AbortSignal>((signal, listener) =>
  signal.addEventListener('abort', listener, { once: true }),
);

/** One call that waits its turn. Only the first in a line asks the store, and only when it is due. */
export class Waiter implements InLine {
  readonly ticket: number;
  claim: RuleClaim;

  private line: Line | undefined;
  private readonly deadline: number;
  private wasWoken = false;
  private endSleep: (() => void) | undefined;

  /** @param claims At least one is enforced. */
  constructor(
    private readonly room: WaitingRoom,
    private readonly claims: readonly RuleClaim[],
    maxWaitMs: number,
    private readonly signal: AbortSignal | undefined,
  ) {
    this.ticket = room.takeTicket();
    this.deadline = performance.now() + maxWaitMs;
    this.claim = claims.find(({ dryRun }) => !dryRun) ?? claims[0];
  }

  /** Gives the verdicts of the charge that was admitted, or of the last refusal. */
  async wait(): Promise<Verdict[]> {
    const stopWatching = this.signal && whenAborted(this.signal, () => this.wake());
    try {
      for (;;) {
        this.signal?.throwIfAborted();
        const ahead = this.claims.find((claim) => this.isAnyoneAheadFor(claim));
        const verdicts = await (ahead ? this.waitBehind(ahead) : this.takeTurn());
        if (verdicts) return verdicts;
      }
    } finally {
      stopWatching?.();
      if (this.line) this.room.leave(this, this.line);
    }
  }

  wake(): void {
    this.wasWoken = true;
    this.endSleep?.();
  }

  private get patienceMs(): number {
    return this.room.isClosed ? 0 : Math.ceil(this.deadline - performance.now());
  }

  private isAnyoneAheadFor(claim: RuleClaim): boolean {
    return !claim.dryRun && (this.room.lineFor(claim)?.first?.ticket ?? Infinity) < this.ticket;
  }

  private standIn(claim: RuleClaim): Line {
    if (this.line && claim === this.claim) return this.line;
    if (this.line) this.room.leave(this, this.line);
    this.claim = claim;
    return (this.line = this.room.join(this));
  }

  private async takeTurn(): Promise<Verdict[] | undefined> {
    const { claims, room } = this;
    // Standing in line while the store answers keeps a later call from overtaking this one.
    this.standIn(this.claim);
    this.wasWoken = false;
    // A call that is willing to wait has not been refused yet, so it starts no block.
    const verdicts = await room.runner.run(
      'charge',
      claims.map((claim) => ({ ...claim, blockMs: 0 })),
    );
    if (!isRefused(claims, verdicts)) return verdicts;

    if (this.isHopeless(verdicts)) {
      return claims.some(({ blockMs }) => blockMs > 0)
        ? room.runner.run('charge', claims)
        : verdicts;
    }
    const lead = leadOf({ claims, verdicts });
    if (this.standIn(claims[lead]).first === this) {
      await this.sleep(Math.min(verdicts[lead].retryAfterMs, this.patienceMs));
    }
    return undefined;
  }

  private async waitBehind(claim: RuleClaim): Promise<Verdict[] | undefined> {
    const { claims, room } = this;
    const isNew = this.line === undefined;
    const waiting = room.lineFor(claim) as Line;
    if (isNew && waiting.length >= MAX_LINE_LENGTH) {
      return refusedBy(
        claim,
        claims,
        await forecast(room.runner, claims, claim, waiting.totalCost + claim.cost),
      );
    }
    const line = this.standIn(claim);
    this.wasWoken = false;
    if (isNew || this.patienceMs <= 0) {
      const verdicts = await forecast(room.runner, claims, claim, line.totalCost);
      if (line.first !== this && this.isHopeless(verdicts))
        return refusedBy(claim, claims, verdicts);
    }
    await this.sleep(this.patienceMs);
    return undefined;
  }

  /** The wait for a slot is only a hint, so it is no reason to give up early. */
  private isHopeless(verdicts: Verdict[]): boolean {
    const { patienceMs } = this;
    return (
      patienceMs <= 0 ||
      this.claims.some(({ dryRun, budget }, index) => {
        const wait = verdicts[index].retryAfterMs;
        return wait > patienceMs && !dryRun && !(budget.holdsSlots && wait === SLOT_WAIT_MS);
      })
    );
  }

  private async sleep(durationMs: number): Promise<void> {
    if (this.wasWoken) return;
    let timer: NodeJS.Timeout | undefined;
    await new Promise<void>((resolve) => {
      this.endSleep = resolve;
      timer = setTimeout(resolve, Math.min(durationMs, LONGEST_TIMER_MS));
    });
    clearTimeout(timer);
  }
}
