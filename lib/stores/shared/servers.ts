import { GLOBAL_KEY } from '../claim.js';
import type { StoreHealth, StoreSettings } from '../store.js';
import { Deadline } from './deadline.js';
import { Delivery, type Driver, SetupError } from './driver.js';
import type { KeyNames } from './key-name.js';
import { ServerNode, silenceOf } from './server-node.js';

const LONGEST_START_MS = 2000;

/** The nodes of one shared store, and the checks that concern them all. */
export class Servers {
  private readonly nodes = new Map<string, ServerNode>();
  private checkingHealth: Promise<StoreHealth> | undefined;

  /** @param onRecovery Runs when a node is back, before any new call reaches it. */
  constructor(
    private readonly driver: Driver,
    private readonly names: KeyNames,
    private readonly settings: StoreSettings,
    private readonly onRecovery: () => void,
  ) {}

  nodeOf(partition: string): ServerNode {
    const name = this.driver.nodeOf(partition);
    let node = this.nodes.get(name);
    if (!node) {
      node = new ServerNode(name, this.driver, this.names, this.settings, this.onRecovery);
      this.nodes.set(name, node);
    }
    return node;
  }

  nodeOfKey(name: string): ServerNode {
    return this.nodeOf(this.driver.partitionOf(name));
  }

  /** @throws SetupError If the store can never work. */
  start(): Promise<void> {
    const waitMs = Math.min(this.settings.timeoutMs, LONGEST_START_MS);
    return Deadline.run(waitMs, async (deadline) => {
      const error = await this.check(deadline, waitMs);
      if (error instanceof SetupError) throw error;
      // A first connection may just be slow, so it takes a call that fails to start an outage.
      if (error) await deadline.race(this.nodeOfKey(this.names.anyNameOf(GLOBAL_KEY)).probe());
    });
  }

  /** Those who ask while a check is under way share its answer. */
  health(): Promise<StoreHealth> {
    const { timeoutMs } = this.settings;
    return (this.checkingHealth ??= Deadline.run(timeoutMs, async (deadline) => {
      const down = [...this.nodes.values()].filter(({ outage }) => outage);
      const probes = deadline.race(Promise.all(down.map((node) => node.probe())));
      const [failed] = await Promise.all([this.check(deadline, timeoutMs), probes]);
      this.checkingHealth = undefined;
      const error = failed ?? down.find(({ outage }) => outage)?.outage?.cause;
      return error ? { up: false, error } : { up: true };
    }));
  }

  /** Resolves once the calls that are under way have ended, however they end. */
  async settled(): Promise<void> {
    await Promise.all([...this.nodes.values()].map((node) => node.settled()));
  }

  /** Those that have not said what became of some batch. */
  inDoubt(): ServerNode[] {
    return [...this.nodes.values()].filter(({ doubts }) => !doubts.isEmpty);
  }

  close(): void {
    for (const node of this.nodes.values()) node.close();
    this.driver.close();
  }

  /** Returns what is wrong, or undefined. */
  private async check(deadline: Deadline, waitMs: number): Promise<Error | undefined> {
    const delivery = new Delivery();
    try {
      if (await deadline.race(this.driver.check(delivery).then(() => true))) return undefined;
    } catch (error) {
      return error as Error;
    }
    const silence = silenceOf(this.driver, waitMs);
    delivery.abandon();
    return silence;
  }
}
