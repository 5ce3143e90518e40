import { hash, randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { type Call, type Delivery, PATIENCE } from '../shared/driver.js';
import type { Connection } from './connection.js';
import { isRedirection, isRefusal, isUnknownScript } from './errors.js';
import { SCRIPT } from './script.js';
import { decode, encode } from './wire.js';

const SCRIPT_SHA = hash('sha1', SCRIPT);

const RETRY_PAUSE_MS = 10;

/** Waits before another attempt, without keeping the process alive. */
export function pause(): Promise<void> {
  return sleep(RETRY_PAUSE_MS, undefined, { ref: false });
}

/**
 * Takes each batch to the server as one script call, which is safe to run twice.
 *
 * A batch in flight has a lane to itself: a key in which the script keeps its reply. A second run
 * finds that reply, or a later batch's, or that its deadline has passed, and so does nothing.
 */
export class BatchSender {
  private readonly id = randomBytes(9).toString('base64url');
  private readonly freeLanes: number[] = [];
  private readonly patienceMs: number;
  private laneCount = 0;
  private serial = 0;
  /** The server's clock less ours. A wrong guess costs one more round sending. */
  private clockOffset = Date.now() - performance.now();
  /** The script that was sent last, until it is answered. */
  private latest: { delivery: Delivery; at: number; resendCount: number } | undefined;

  constructor(
    private readonly connection: Connection,
    private readonly prefix: string,
    timeoutMs: number,
  ) {
    this.patienceMs = timeoutMs * PATIENCE;
  }

  /**
   * @param tag The hash tag of the calls' keys, or `''` on a server that has no slots.
   * @param slots With `'mixed'` the tag only picks the node. Such a batch is not tried again once
   * it is known to have done nothing.
   * @returns False in that case only.
   */
  async send(
    calls: readonly Call[],
    tag: string,
    delivery: Delivery,
    slots?: 'mixed',
  ): Promise<boolean> {
    const { connection, patienceMs } = this;
    const serial = ++this.serial;
    const lane = this.freeLanes.pop() ?? this.laneCount++;
    const laneKey = `${this.prefix}{${tag}}lane:${this.id}:${lane}`;
    let bySource = false;
    // Set while a copy may have run unheard. The deadline then stands, so that no later copy can
    // run after that one's reply has expired from the lane.
    let isInDoubt = false;
    let sentAt = 0;
    let deadline = 0;
    try {
      while (!delivery.isAbandoned) {
        if (slots === 'mixed' && !isInDoubt && (sentAt > 0 || !connection.isReady())) return false;
        if (!connection.isReady() || this.isStuck()) {
          connection.wake?.();
          await pause();
          continue;
        }
        if (!isInDoubt) {
          sentAt = performance.now();
          deadline = Math.ceil(sentAt + this.clockOffset) + patienceMs;
        }
        const laneExpiry = deadline + patienceMs;
        const { keys, input } = encode(calls, {
          serial,
          deadline,
          expectedTime: performance.now() + this.clockOffset,
          now: delivery.now,
          laneKey,
        });
        const declared = slots === 'mixed' ? [laneKey] : keys;
        const args = [input, String(laneExpiry), ...(slots === 'mixed' ? keys : [])];
        const resendCount = connection.resendCount();
        const sent = (this.latest = { delivery, at: performance.now(), resendCount });
        delivery.noteDoubt(true);
        let answer: (number | string)[];
        try {
          answer = await (bySource
            ? connection.run('eval', SCRIPT, declared, args)
            : connection.run('evalsha', SCRIPT_SHA, declared, args));
        } catch (error) {
          isInDoubt ||= !isRefusal(error) || connection.resendCount() !== resendCount;
          delivery.noteDoubt(isInDoubt);
          const isMoving = connection.isCluster && isRedirection(error);
          if (isUnknownScript(error) && !bySource) bySource = true;
          else if (!isMoving) throw error;
          delivery.heard();
          if (isMoving) await pause();
          continue;
        } finally {
          if (this.latest === sent) this.latest = undefined;
        }
        if (delivery.isAbandoned) break;
        const { serverTime, wasApplied } = decode(calls, answer);
        this.clockOffset = serverTime - performance.now();
        if (wasApplied) return true;

        // It was turned back. The lane shows that no copy ran, unless it may have expired.
        isInDoubt ||= connection.resendCount() !== resendCount;
        if (isInDoubt && serverTime >= laneExpiry && performance.now() - sentAt >= patienceMs) {
          throw new Error('a batch reached the server too late to be tried again');
        }
        // Until the deadline, a copy that was held up on its way can still run.
        isInDoubt &&= serverTime <= deadline;
        delivery.noteDoubt(isInDoubt);
        delivery.heard();
        if (isInDoubt) await pause();
      }
      throw new Error('the batch was abandoned');
    } finally {
      this.freeLanes.push(lane);
    }
  }

  /**
   * Nothing overtakes a script that was given up on its connection. Writing more would only keep
   * the `socketTimeout` of node-redis, which counts a write as a sign of life, from ending it.
   */
  private isStuck(): boolean {
    const { latest, connection } = this;
    if (!latest?.delivery.isAbandoned || connection.isCluster) return false;
    const isSameConnection = connection.resendCount() === latest.resendCount;
    return isSameConnection && performance.now() - latest.at < this.patienceMs;
  }
}
