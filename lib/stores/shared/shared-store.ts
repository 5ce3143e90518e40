import { setImmediate, setTimeout as sleep } from 'node:timers/promises';
import { type Clock, steadyClock } from '../../core/clock.js';
import { andThen, both, type MaybePromise, type Pending } from '../../core/maybe-promise.js';
import { type Claim, isRefused } from '../claim.js';
import { isQuota } from '../holds/quota-claim.js';
import { withMarkers } from '../markers.js';
import type { Operation } from '../operation.js';
import type { Store, StoreHealth, StoreSettings } from '../store.js';
import type { Recipient } from './batcher.js';
import type { Deadline } from './deadline.js';
import { Call, type Driver, PATIENCE, SetupError } from './driver.js';
import { type Failure, isDecision } from './failure.js';
import { Fallback } from './fallback.js';
import { FloodGate } from './flood-gate.js';
import { HoldRenewer } from './hold-renewer.js';
import { KeyNames } from './key-name.js';
import { LastHeard } from './last-heard.js';
import { Leases, needsLease } from './leases.js';
import { Outbox } from './outbox.js';
import { Servers } from './servers.js';
import { MAX_CALL_CLAIMS, SplitCall } from './split-call.js';

/** Stands for the fallback among the partitions. No driver names one like it. */
const LOCAL = '\0local';

/** How often `flush` asks a node that has just gone down. */
const FLUSH_PAUSE_MS = 50;

function mayBeRenewed(claim: Claim): boolean {
  return isQuota(claim) || needsLease(claim);
}

/** A call that somebody waits for. It is a class for the reason that `Call` is. */
class PendingCall implements Recipient {
  /** @param corrections Present for a whole charge, as `FloodGate.noteRefusal` takes it. */
  constructor(
    private readonly store: SharedStore,
    private readonly call: Call,
    private readonly corrections: number | undefined,
    private readonly resolve: (answered?: MaybePromise<void>) => void,
  ) {}

  answered(): void {
    this.store.hear(this.call);
    this.store.watchForFlood(this.call, this.corrections);
    this.resolve();
  }

  failed(failure: Failure): void {
    this.resolve(new Promise((resolve) => resolve(this.store.recoverFrom(failure, this.call))));
  }
}

/** Takes each claim to the server that holds its key, or to the fallback if that cannot answer. */
export class SharedStore implements Store {
  private readonly clock: Clock;
  private readonly names: KeyNames;
  private readonly servers: Servers;
  private readonly heard = new LastHeard();
  private readonly outbox: Outbox;
  private readonly fallback: Fallback;
  private readonly leases: Leases;
  private readonly holds: HoldRenewer;
  /** Absent under the `clock` option, whose time need not pass. */
  private readonly floodGate: FloodGate | undefined;

  constructor(
    private readonly driver: Driver,
    private readonly settings: StoreSettings,
  ) {
    this.clock = settings.clock ?? steadyClock;
    this.names = new KeyNames(driver);
    this.servers = new Servers(driver, this.names, settings, () => {
      void this.outbox.drain();
      this.leases.renewDisrupted();
      this.holds.renewAllDue();
    });
    const isUp = (name: string): boolean => !this.servers.nodeOfKey(name).outage;
    this.outbox = new Outbox(
      {
        isUp,
        send: (operation, claim, name) => this.sendHeld(new Call(operation, [claim], [name])),
      },
      this.clock,
      settings.observer,
    );
    this.fallback = new Fallback(this.heard, this.outbox, this.clock);
    this.leases = new Leases(
      { run: this.dispatch.bind(this), isUp: (claim) => isUp(this.names.nameOf(claim)) },
      this.clock,
    );
    this.holds = new HoldRenewer(
      { isUp, settle: (claim) => this.rerun('settle', [claim]) },
      this.clock,
    );
    this.floodGate = settings.clock ? undefined : new FloodGate(this.heard);
  }

  get quotaObstacle(): string | undefined {
    return this.driver.quotaObstacle;
  }

  run(operation: Operation, claims: readonly Claim[], isWaiting?: boolean): MaybePromise<void> {
    if (!claims.some(mayBeRenewed)) return this.dispatch(operation, claims, isWaiting);
    const renewals = operation === 'settle' ? this.stopRenewing(claims) : this.prepare(claims);
    const asking = renewals
      ? renewals.then(() => this.dispatch(operation, claims))
      : this.dispatch(operation, claims, isWaiting);
    if (claims.every(({ spending }) => spending !== 'refundable')) return asking;
    return andThen(asking, () => this.startRenewing(claims));
  }

  owe(claim: Claim, amount: number, time: number): void {
    this.outbox.owe(claim, this.names.nameOf(claim), amount, time);
  }

  start(): Promise<void> {
    return this.servers.start();
  }

  health(): Promise<StoreHealth> {
    return this.servers.health();
  }

  /** A node that has just gone down is waited for. One that has long been down is asked once. */
  async flush(deadline: Deadline): Promise<void> {
    await this.servers.settled();
    // An answer can lead to one more correction, as when a slot waited for its renewal.
    await setImmediate();
    await this.servers.settled();
    await this.outbox.drain();
    while (!deadline.hasPassed) {
      const owed = this.outbox.waitingNames().map((name) => this.servers.nodeOfKey(name));
      const nodes = new Set([...owed, ...this.servers.inDoubt()]);
      await Promise.all([...nodes].map((node) => node.probe()));
      await this.outbox.drain();
      const since = steadyClock() - this.settings.timeoutMs * PATIENCE;
      if (![...nodes].some(({ outage, downSince }) => outage && downSince > since)) return;
      await sleep(FLUSH_PAUSE_MS);
    }
  }

  close(): void {
    this.leases.close();
    this.holds.close();
    this.servers.close();
    this.outbox.close();
  }

  /** Takes note of a call that its server has answered. */
  hear({ claims, names }: Call): void {
    this.heard.hear(claims, names, this.clock());
  }

  watchForFlood({ claims, names }: Call, corrections: number | undefined): void {
    if (corrections === undefined || !isRefused(claims)) return;
    this.floodGate?.noteRefusal(claims, names, corrections);
  }

  /**
   * Answers a call that its server did not. A driver does not say which key it cannot read, so the
   * claims that can do without the others are tried again: a settlement's one by one, a decision's
   * without its dry runs, and then without those that may be let through.
   */
  recoverFrom(failure: Failure, call: Call): MaybePromise<void> {
    const { operation, claims, names } = call;
    if (failure.kind !== 'bad-key' || claims.length === 1) {
      return this.fallback.answer(call, failure);
    }
    if (operation === 'settle') {
      const singles = claims.map(async (claim) => this.rerun(operation, [claim]));
      return Promise.all(singles).then(() => {});
    }
    const hasDryRun = claims.some(({ rule }) => rule.dryRun);
    const isKept = claims.map((claim) => (hasDryRun ? !claim.rule.dryRun : failure.stops(claim)));
    const kept = claims.filter((_, index) => isKept[index]);
    if (!isDecision(operation) || kept.length === claims.length) {
      return this.fallback.answer(call, failure);
    }
    const isLeft = (_: unknown, index: number): boolean => !isKept[index];
    this.fallback.answer(new Call(operation, claims.filter(isLeft), names.filter(isLeft)), failure);
    return this.rerun(operation, kept);
  }

  /** @throws If the store would lose a quota that is among the claims. */
  private prepare(claims: readonly Claim[]): void {
    for (const claim of claims) {
      if (!isQuota(claim)) continue;
      const obstacle = this.driver.quotaObstacle;
      if (obstacle && !claim.rule.dryRun) throw new SetupError(obstacle);
      // A test's clock may have jumped past a hold's end while no timer ran.
      if (this.settings.clock) this.holds.renewIfDue(this.names.nameOf(claim));
    }
  }

  private startRenewing(claims: readonly Claim[]): void {
    for (const claim of claims) {
      if (isQuota(claim)) this.holds.add(claim, this.names.nameOf(claim));
      else this.leases.add(claim);
    }
  }

  /** A settle waits for the renewals that are under way, or it would name what has moved. */
  private stopRenewing(claims: readonly Claim[]): Pending {
    let renewals: Pending = undefined;
    for (const claim of claims) {
      const renewal = isQuota(claim)
        ? this.holds.remove(claim, this.names.nameOf(claim))
        : this.leases.remove(claim);
      renewals = both(renewals, renewal);
    }
    return renewals;
  }

  private dispatch(
    operation: Operation,
    asked: readonly Claim[],
    isWaiting?: boolean,
  ): MaybePromise<void> {
    const claims = operation === 'record' || operation === 'credit' ? withMarkers(asked) : asked;
    const names = claims.map(this.names.nameOf);
    let corrections: number | undefined;
    if (operation === 'charge' && !isWaiting) {
      if (this.floodGate?.refuses(claims, names)) return undefined;
      corrections = this.heard.corrections;
    } else if (!isDecision(operation) && operation !== 'read' && operation !== 'alert') {
      this.heard.noteCorrection(names);
    }
    return this.route(new Call(operation, claims, names), corrections);
  }

  /** Runs an operation of the store's own making, which neither starts nor ends a flood. */
  private rerun(operation: Operation, claims: readonly Claim[]): MaybePromise<void> {
    if (claims.length === 0) return undefined;
    return this.route(new Call(operation, claims, claims.map(this.names.nameOf)), undefined);
  }

  private route(call: Call, corrections: number | undefined): MaybePromise<void> {
    const partition = this.partitionOf(call, 0);
    for (let index = 1; index < call.claims.length; index++) {
      if (index === MAX_CALL_CLAIMS || this.partitionOf(call, index) !== partition) {
        return this.runInParts(call, corrections);
      }
    }
    return this.send(partition, call, corrections);
  }

  private partitionOf({ claims, names }: Call, index: number): string {
    return claims[index].corrects?.local ? LOCAL : this.driver.partitionOf(names[index]);
  }

  private send(partition: string, call: Call, corrections?: number): MaybePromise<void> {
    if (partition === LOCAL) return this.fallback.refundLocalCharges(call);
    const node = this.servers.nodeOf(partition);
    if (node.outage) return this.fallback.answer(call, node.outage);
    for (const name of call.names) void this.outbox.deliver(name);
    return new Promise((resolve) =>
      node.send(partition, call, new PendingCall(this, call, corrections, resolve)),
    );
  }

  private sendHeld(call: Call): Promise<Failure | undefined> {
    const partition = this.driver.partitionOf(call.names[0]);
    return new Promise((resolve) =>
      this.servers.nodeOf(partition).send(partition, call, {
        answered: () => {
          this.hear(call);
          resolve(undefined);
        },
        failed: resolve,
      }),
    );
  }

  private async runInParts(whole: Call, corrections: number | undefined): Promise<void> {
    const partitions = whole.claims.map((_, index) => this.partitionOf(whole, index));
    const split = new SplitCall(whole, partitions);
    // A call that is sure to end in a 503 changes nothing on the nodes that are up.
    for (const { partition, claims } of split.parts) {
      if (partition === LOCAL) continue;
      this.servers.nodeOf(partition).outage?.checkPassable(whole.operation, claims);
    }
    await split.run({
      send: (partition, call) => this.send(partition, call),
      settle: (claims) => this.rerun('settle', claims),
      owe: this.owe.bind(this),
    });
    this.watchForFlood(whole, corrections);
  }
}
