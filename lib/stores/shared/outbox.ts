import { detached } from '../../core/background.js';
import type { Clock } from '../../core/clock.js';
import type { Claim } from '../claim.js';
import type { Operation } from '../operation.js';
import type { Fate, StoreObserver } from '../store.js';
import { leftOfCharge } from './ageing.js';
import { Correction } from './correction.js';
import type { Failure, Outcome } from './failure.js';
import { HeldKey } from './held-key.js';

/** The bound on each of two things: keys with costs or blocks, and corrections. */
const MAX_HELD = 50_000;

/** Delivering this many keys at a time leaves the server room for new calls. */
const KEYS_AT_A_TIME = 256;

/** A full outbox looks for what has expired at most this often. */
const PURGE_EVERY_MS = 1000;

/** The outbox's way to the servers. */
export interface Sender {
  isUp(name: string): boolean;
  /** Sends at once, and resolves with undefined if the claim was answered. */
  send(operation: Operation, claim: Claim, name: string): Promise<Failure | undefined>;
}

/** Keeps what could not be sent, and delivers it at most once. It reports all that it loses. */
export class Outbox {
  private readonly keys = new Map<string, HeldKey>();
  /** For each thing that is on its way, what reports that no answer will come. */
  private readonly sent = new Set<() => void>();
  private correctionCount = 0;
  private purgedAt = -Infinity;
  private draining: Promise<void> | undefined;
  private hasNews = false;
  private isClosed = false;

  constructor(
    private readonly sender: Sender,
    private readonly clock: Clock,
    private readonly observer: StoreObserver,
  ) {}

  /** The names of the keys that have something to deliver now. */
  waitingNames(): string[] {
    this.purge(this.clock());
    return [...this.keys.keys()];
  }

  /** Keeps a final cost on a window that was decided at `time`. It can be lowered only until it is sent. */
  owe(claim: Claim, name: string, amount: number, time: number): void {
    const now = this.clock();
    if (leftOfCharge(claim, Math.abs(amount), time, now) === 0) return;
    const key = this.keep(claim, name, this.hasRoomFor(name));
    this.lose(claim, key ? key.owe(amount, time, now) : amount, 'dropped');
  }

  block(claim: Claim, name: string, until: number): void {
    const key = this.keep(claim, name, this.hasRoomFor(name));
    if (key) key.blockedUntil = Math.max(key.blockedUntil, until);
    else this.observer.correctionLost(claim, 0, 'dropped');
  }

  /** Takes over a settle that was never sent. Returns what carries it, unless it is dropped. */
  correct(claim: Claim, name: string): Correction | undefined {
    const last = this.keys.get(name)?.corrections.at(-1);
    if (last?.absorb(claim)) return last;
    const correction = new Correction(claim);
    return this.queue(correction, name) ? correction : undefined;
  }

  /** Takes the word on a correction that was sent, and sends it again if it did nothing. */
  conclude(correction: Correction, name: string, outcome: Outcome): void {
    if (outcome === 'unapplied') return void this.queue(correction, name);
    if (typeof outcome === 'string') return this.abandon(correction, outcome);
    correction.claim.takeAnswer(outcome);
    correction.tellWaiters(true);
  }

  /** Sends what a key is owed, so that it goes ahead of any later call, and a reset wipes it out. */
  deliver(name: string): Promise<unknown> | undefined {
    const key = this.keys.get(name);
    if (!key) return undefined;
    this.keys.delete(name);
    this.correctionCount -= key.corrections.length;
    const now = this.clock();
    return Promise.all([
      this.sendDebts(key, name, now),
      this.sendBlock(key, name, now),
      ...key.corrections.map((correction) => this.sendCorrection(correction, name)),
    ]);
  }

  /** Delivers to every node that is up, and resolves when that is done. */
  drain(): Promise<void> {
    this.hasNews = true;
    return (this.draining ??= detached(() => this.drainUntilQuiet()));
  }

  /** Reports all that has not arrived. */
  close(): void {
    const now = this.clock();
    this.isClosed = true;
    for (const giveUp of this.sent) giveUp();
    for (const key of this.keys.values()) {
      this.lose(key.claim, key.owedAt(now), 'dropped');
      if (key.blockedUntil > now) this.observer.correctionLost(key.claim, 0, 'dropped');
      for (const correction of key.corrections) this.abandon(correction, 'dropped');
    }
    this.sent.clear();
    this.keys.clear();
  }

  /** A cost of 0 is no loss. */
  lose(claim: Claim, cost: number, fate: Fate): void {
    if (cost !== 0) this.observer.correctionLost(claim, cost, fate);
  }

  private abandon(correction: Correction, fate: Fate): void {
    this.lose(correction.claim, correction.cost, fate);
    correction.tellWaiters(false);
  }

  private queue(correction: Correction, name: string): boolean {
    const key = this.keep(correction.claim, name, this.correctionCount < MAX_HELD);
    if (!key) this.abandon(correction, 'dropped');
    else {
      key.corrections.push(correction);
      this.correctionCount++;
    }
    return key !== undefined;
  }

  private hasRoomFor(name: string): boolean {
    if (this.keys.size < MAX_HELD || this.keys.has(name)) return true;
    const now = this.clock();
    if (Math.abs(now - this.purgedAt) >= PURGE_EVERY_MS) this.purge(now);
    return this.keys.size < MAX_HELD;
  }

  private purge(now: number): void {
    this.purgedAt = now;
    for (const [name, key] of this.keys) if (key.isEmptyAt(now)) this.keys.delete(name);
  }

  private keep(claim: Claim, name: string, hasRoom: boolean): HeldKey | undefined {
    if (!hasRoom || this.isClosed) return undefined;
    let key = this.keys.get(name);
    if (!key) this.keys.set(name, (key = new HeldKey(claim.another(0))));
    if (this.sender.isUp(name)) void this.drain();
    return key;
  }

  private async drainUntilQuiet(): Promise<void> {
    // Whoever started this is still filling in the key.
    await Promise.resolve();
    while (this.hasNews) {
      this.hasNews = false;
      const sending: unknown[] = [];
      for (const name of this.keys.keys()) {
        if (!this.sender.isUp(name)) continue;
        if (sending.push(this.deliver(name)) === KEYS_AT_A_TIME) {
          await Promise.all(sending.splice(0));
        }
      }
      await Promise.all(sending);
    }
    this.draining = undefined;
  }

  private async sendDebts(key: HeldKey, name: string, now: number): Promise<void> {
    const claim = key.claim.another(key.owedAt(now), 'final');
    if (claim.cost === 0) return;
    await this.send(claim, name, (outcome) => {
      if (outcome === 'unapplied')
        for (const { amount, time } of key.debts) this.owe(claim, name, Math.ceil(amount), time);
      else if (typeof outcome === 'string') this.lose(claim, claim.cost, outcome);
    });
  }

  private sendCorrection(correction: Correction, name: string): Promise<void> {
    return this.send(correction.claim, name, (outcome) => this.conclude(correction, name, outcome));
  }

  /** A block that arrives twice ends at the same time, so it is sent again whatever became of it. */
  private async sendBlock(key: HeldKey, name: string, now: number): Promise<void> {
    if (key.blockedUntil <= now) return;
    const claim = key.claim.another(0);
    claim.blockMs = key.blockedUntil - now;
    const giveUp = (): void => this.observer.correctionLost(claim, 0, 'unknown');
    this.sent.add(giveUp);
    const failure = await this.sender.send('block', claim, name);
    if (!this.sent.delete(giveUp) || !failure) return;
    if (failure.kind === 'bad-key') this.observer.correctionLost(claim, 0, 'dropped');
    else this.block(claim, name, key.blockedUntil);
  }

  /** Resolves when the try is over. The listener may be told long after that. */
  private async send(claim: Claim, name: string, tell: (outcome: Outcome) => void): Promise<void> {
    const giveUp = (): void => tell('unknown');
    this.sent.add(giveUp);
    const failure = await this.sender.send('settle', claim, name);
    if (!this.sent.delete(giveUp)) return;
    if (failure) failure.trace(0, tell);
    else tell(claim);
  }
}
