import { detached } from '../../core/background.js';
import type { Clock } from '../../core/clock.js';
import type { Claim } from '../claim.js';
import type { Operation, StoreObserver } from '../store.js';
import { leftOfCharge } from './ageing.js';
import type { Failure } from './failure.js';
import { HeldKey } from './held-key.js';

/** The bound on each of two things: keys with costs or blocks, and refunds. */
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
  /** What is on its way, with the cost that is lost if no answer comes. */
  private readonly sent = new Map<Claim, number>();
  private refundCount = 0;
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

  /** Holds a final cost that was decided at `time`. It can be lowered only until it is sent. */
  owe(claim: Claim, name: string, amount: number, time: number): void {
    const now = this.clock();
    if (leftOfCharge(claim, Math.abs(amount), time, now) === 0) return;
    const key = this.hold(claim, name, this.hasRoomFor(name));
    this.lose(claim, key ? key.owe(amount, time, now) : amount);
  }

  block(claim: Claim, name: string, until: number): void {
    const key = this.hold(claim, name, this.hasRoomFor(name));
    if (key) key.blockedUntil = Math.max(key.blockedUntil, until);
    else this.loseBlock(claim);
  }

  /** Holds the refund of a charge that the server made. */
  refund(claim: Claim, name: string): void {
    const key = this.hold(claim, name, this.refundCount < MAX_HELD);
    if (!key) return this.lose(claim, -claim.cost);
    key.refunds.push(claim.copy());
    this.refundCount++;
  }

  /** Sends what a key is owed, so that it goes ahead of any later call, and a reset wipes it out. */
  deliver(name: string): Promise<unknown> | undefined {
    const key = this.keys.get(name);
    if (!key) return undefined;
    this.keys.delete(name);
    this.refundCount -= key.refunds.length;
    const now = this.clock();
    return Promise.all([
      this.sendDebts(key, name, now),
      this.sendBlock(key, name, now),
      ...key.refunds.map((refund) => this.sendRefund(refund, name)),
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
    for (const [claim, cost] of this.sent) {
      if (claim.blockMs > 0) this.loseBlock(claim);
      else this.lose(claim, cost);
    }
    for (const key of this.keys.values()) {
      this.lose(key.claim, key.owedAt(now));
      if (key.blockedUntil > now) this.loseBlock(key.claim);
      for (const refund of key.refunds) this.lose(refund, -refund.cost);
    }
    this.sent.clear();
    this.keys.clear();
  }

  /** A cost of 0 is no loss. */
  lose(claim: Claim, cost: number): void {
    if (cost !== 0) this.observer.correctionLost(claim, cost);
  }

  private loseBlock(claim: Claim): void {
    this.observer.correctionLost(claim, 0);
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

  private hold(claim: Claim, name: string, hasRoom: boolean): HeldKey | undefined {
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
    const owed = key.owedAt(now);
    if (owed === 0) return;
    const period = key.claim.calendar?.periodAt(now);
    const claim = key.claim.another(owed, period ? 'refundable' : 'final');
    if ((await this.send('overrun', claim, name, owed))?.isRetriable) {
      for (const { amount, time } of key.debts) this.owe(claim, name, Math.ceil(amount), time);
    } else if (period && claim.receipt) {
      // Only the server's clock tells which period the cost arrived in.
      const { time } = claim.receipt;
      if (time < period.start) this.lose(claim, owed);
      if (time < period.start || time >= period.end) this.refund(claim.reversal(), name);
    }
  }

  /** A block that arrives twice ends at the same time, so it is the one thing that is sent again. */
  private async sendBlock(key: HeldKey, name: string, now: number): Promise<void> {
    if (key.blockedUntil <= now) return;
    const claim = key.claim.another(0);
    claim.blockMs = key.blockedUntil - now;
    const failure = await this.send('block', claim, name, 0);
    if (failure?.kind === 'bad-key') this.loseBlock(claim);
    else if (failure) this.block(claim, name, key.blockedUntil);
  }

  private async sendRefund(claim: Claim, name: string): Promise<void> {
    if ((await this.send('refund', claim, name, -claim.cost))?.isRetriable)
      this.refund(claim, name);
  }

  /** Reports a cost that cannot be sent again. Resolves with the failure, unless `close` came first. */
  private async send(
    operation: Operation,
    claim: Claim,
    name: string,
    cost: number,
  ): Promise<Failure | undefined> {
    this.sent.set(claim, cost);
    const failure = await this.sender.send(operation, claim, name);
    if (!this.sent.delete(claim)) return undefined;
    if (failure && !failure.isRetriable) this.lose(claim, cost);
    return failure;
  }
}
