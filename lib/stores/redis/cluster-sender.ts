import { type Call, Delivery } from '../shared/driver.js';
import type { Connection } from './connection.js';
import { MergedBatch, type SlotBatch } from './merged-batch.js';
import type { BatchSender } from './batch-sender.js';
import { ownerOfTag, sampleTags } from './tags.js';

/** After a node has turned a merged batch back, its batches go alone for this long. */
const ALONE_MS = 100;

/** Returns 1 if the server refuses to read an undeclared key. `KEYS[1]` shows the `keyPrefix`. */
const REFUSAL_SCRIPT = /* lua */ `
return redis.pcall('MGET', KEYS[1]:sub(1, -#ARGV[1] - 1) .. ARGV[2]).err and 1 or 0`;

interface Route {
  /** By `performance.now()`. It stays infinite unless the node has shown that merging is safe. */
  opensAt: number;
  filling: MergedBatch | undefined;
}

/**
 * Takes batches to the nodes of a Cluster. A batch has one slot, and with many callers that is
 * about one call. So those that leave for a node together travel as one script.
 *
 * Each batch is resolved one step after its reply, whichever way it went. The store takes the answer
 * that it hears last for the latest, so a step more would let an older one overtake it.
 */
export class ClusterSender {
  private readonly routes = new Map<string, Route>();

  constructor(
    private readonly sender: BatchSender,
    private readonly connection: Connection,
    private readonly prefix: string,
    private readonly timeoutMs: number,
  ) {}

  send(calls: readonly Call[], tag: string, delivery: Delivery): Promise<unknown> {
    const route = this.routeOf(tag);
    return new Promise((resolve) => {
      const part = { calls, tag, delivery, resolve };
      if (!route || performance.now() < route.opensAt) return this.sendAlone(part);
      if (route.filling?.add(part)) return;
      const merged = (route.filling = new MergedBatch(part));
      process.nextTick(() => this.sendMerged(merged, route));
    });
  }

  private sendMerged(merged: MergedBatch, route: Route): void {
    if (route.filling === merged) route.filling = undefined;
    const { parts } = merged;
    if (parts.length === 1 || parts.some(({ delivery }) => delivery.isAbandoned)) {
      return parts.forEach(this.sendAlone);
    }
    const sending = this.sender.send(merged.allCalls(), parts[0].tag, merged, 'mixed');
    sending.then(
      (wasApplied) => {
        if (wasApplied) return parts.forEach(({ resolve }) => resolve(undefined));
        route.opensAt = performance.now() + ALONE_MS;
        parts.forEach(this.sendAlone);
      },
      () => parts.forEach(({ resolve }) => resolve(sending)),
    );
  }

  /**
   * A client follows a moving slot by itself, and can take seconds without a word, which would pass
   * for a silent node. An empty batch has one key only, so it gets through meanwhile.
   */
  private readonly sendAlone = ({ calls, tag, delivery, resolve }: SlotBatch): void => {
    const ping = new Delivery();
    const answered = (): void => {
      if (ping.isAbandoned) return;
      delivery.heard();
      timer.refresh();
    };
    // If the node fails, the batch itself reports it.
    const sendPing = (): unknown => this.sender.send([], tag, ping).then(answered, () => {});
    const timer = setTimeout(sendPing, this.timeoutMs / 4).unref();
    const end = (outcome?: unknown): void => {
      ping.abandon();
      clearTimeout(timer);
      resolve(outcome);
    };
    delivery.whenAbandoned(() => ping.abandon());
    const sending = this.sender.send(calls, tag, delivery);
    sending.then(end, () => end(sending));
  };

  private routeOf(tag: string): Route | undefined {
    const owner = this.connection.isReady() ? ownerOfTag(this.connection, tag) : undefined;
    if (owner === undefined) return undefined;
    let route = this.routes.get(owner);
    if (!route) {
      this.routes.set(owner, (route = { opensAt: Infinity, filling: undefined }));
      this.openIfSafe(route, owner, tag).catch(() => this.routes.delete(owner));
    }
    return route;
  }

  /**
   * A merged batch relies on the node to refuse keys that it does not hold. Redis and Valkey do, but a
   * proxy or another server might write them in the wrong place.
   */
  private async openIfSafe(route: Route, owner: string, tag: string): Promise<void> {
    const { connection, prefix } = this;
    const foreignTag = sampleTags(connection).find(
      (each) => ownerOfTag(connection, each) !== owner,
    );
    if (foreignTag === undefined) return;
    const [own, foreign] = [tag, foreignTag].map((each) => `${prefix}{${each}}trial`);
    const refuses = await connection.run('eval', REFUSAL_SCRIPT, [own], [own, foreign]);
    if (Number(refuses) === 1) route.opensAt = 0;
  }
}
