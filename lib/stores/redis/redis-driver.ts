import { memoize } from '../../core/memoize.js';
import type { Call, Delivery, Driver } from '../shared/driver.js';
import { ClusterSender } from './cluster-sender.js';
import type { Connection } from './connection.js';
import { MAX_SCRIPT_CLAIMS } from './merged-batch.js';
import { BatchSender, pause } from './batch-sender.js';
import type { Durability } from './durability.js';
import { isCrossSlot, isRedirection, setupErrorOf } from './errors.js';
import { ownerOfTag, sampleTags, TAG_LENGTH } from './tags.js';

/**
 * Calls each command that a batch may need, on a key that it leaves deleted. Most batches need only
 * some, so a missing privilege would otherwise show long after start-up. The first is a write,
 * which a server that is full or read-only refuses.
 */
const TRIAL_SCRIPT = /* lua */ `
local key = KEYS[1]
for _, command in ipairs({
  { 'SET', key, '', 'PX', 1000 }, { 'TIME' }, { 'MGET', key }, { 'SETRANGE', key, 0, '' },
  { 'PEXPIREAT', key, 1 }, { 'UNLINK', key }, { 'HGET', key, '' }, { 'HDEL', key, '' },
  { 'HSET', key, '', '' }, { 'UNLINK', key },
}) do
  local reply = redis.pcall(unpack(command))
  if type(reply) == 'table' and reply.err then return { err = reply.err .. ' (' .. command[1] .. ')' } end
end
`;

/** Each call looks its node up by this name, which is quick only for a string that V8 has seen. */
const nodeNameOf = memoize((address) => `Redis at ${address}`);

/** Groups keys as the server needs them, and tells a wrong setup from an outage. */
export class RedisDriver implements Driver {
  readonly usualBatchKeys = MAX_SCRIPT_CLAIMS;
  readonly maxBatchKeys = MAX_SCRIPT_CLAIMS;
  readonly maxBatchClaims = MAX_SCRIPT_CLAIMS;

  private readonly sender: BatchSender;
  private readonly router: BatchSender | ClusterSender;
  /** A Cluster behind one address has slots too, which shows when it first refuses to mix them. */
  private hasSlots: boolean;

  constructor(
    private readonly connection: Connection,
    private readonly prefix: string,
    private readonly timeoutMs: number,
    /** Absent if the app accepts a loss of data. */
    private readonly durability: Durability | undefined,
  ) {
    this.sender = new BatchSender(connection, prefix, timeoutMs);
    this.router = connection.isCluster
      ? new ClusterSender(this.sender, connection, prefix, timeoutMs)
      : this.sender;
    this.hasSlots = connection.isCluster;
  }

  get maxBatchesInFlight(): number {
    return this.hasSlots ? 128 : 16;
  }

  get quotaObstacle(): string | undefined {
    return this.durability?.obstacle;
  }

  fullName(name: string): string {
    return `${this.prefix}{${name.slice(0, TAG_LENGTH)}}${name.slice(TAG_LENGTH)}`;
  }

  partitionOf(name: string): string {
    const tagAt = this.prefix.length + 1;
    return this.hasSlots ? name.slice(tagAt, tagAt + TAG_LENGTH) : '';
  }

  nodeOf(partition: string): string {
    const owner = partition && ownerOfTag(this.connection, partition);
    return owner ? nodeNameOf(owner) : 'Redis';
  }

  async send(calls: readonly Call[], delivery: Delivery): Promise<void> {
    const tag = this.partitionOf(calls[0].names[0]);
    try {
      await this.router.send(calls, tag, delivery);
      // A node that start-up has missed is inspected before its probe counts as answered.
      const inspecting = this.inspect(this.connection, tag);
      if (inspecting) await inspecting;
    } catch (error) {
      if (tag !== '' || !isCrossSlot(error)) throw setupErrorOf(error, this.prefix) ?? error;
      this.hasSlots = true;
      await this.send(calls, delivery);
    }
  }

  async check(delivery: Delivery): Promise<void> {
    const standIn = this.connection.standIn?.();
    const connection = standIn ?? this.connection;
    try {
      await this.untilReady(connection, delivery);
      await this.tryServers(connection, delivery);
    } catch (error) {
      // A Cluster client that has given up following a slot is still the right client.
      if (connection.isCluster && isRedirection(error)) throw error;
      throw setupErrorOf(error, this.prefix) ?? error;
    } finally {
      // The trials on the other servers need not go on once one has failed.
      delivery.abandon();
      standIn?.close();
    }
  }

  obstacles(): string[] {
    const { connection } = this;
    if (!connection.isReady()) {
      return ['the client is not connected', connection.lastError() ?? []].flat();
    }
    return [
      "if the server is up, the connection may be dead, which the client's socketTimeout mends",
    ];
  }

  close(): void {}

  /** A client that the server turns away keeps trying, and tells why only in its events. */
  private async untilReady(connection: Connection, trial: Delivery): Promise<void> {
    connection.wake?.();
    while (!connection.isReady()) {
      const reason = new Error(connection.lastError() ?? 'the client is not connected');
      if (trial.isAbandoned || setupErrorOf(reason, this.prefix)) throw reason;
      await pause();
    }
  }

  private inspect(connection: Connection, tag: string): Promise<void> | undefined {
    return this.durability?.inspect(connection, this.nodeOf(this.hasSlots ? tag : ''), tag);
  }

  private async tryServers(connection: Connection, trial: Delivery): Promise<void> {
    const sender =
      connection === this.connection
        ? this.sender
        : new BatchSender(connection, this.prefix, this.timeoutMs);
    const tryOn = (...tags: string[]): Promise<unknown> => {
      const keys = tags.map((tag) => `${this.prefix}{${tag}}trial`);
      return Promise.all([
        connection.run('eval', TRIAL_SCRIPT, keys, []),
        sender.send([], tags[0], trial),
        this.inspect(connection, tags[0]),
      ]);
    };
    if (!this.hasSlots) {
      await tryOn('AA', 'AB').catch((error: unknown) => {
        if (!isCrossSlot(error)) throw error;
        this.hasSlots = true;
      });
    }
    if (this.hasSlots) await Promise.all(sampleTags(connection).map((tag) => tryOn(tag)));
  }
}
