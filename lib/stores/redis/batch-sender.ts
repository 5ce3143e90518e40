import { hash } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import {
  type Call,
  type Delivery,
  LANE_LIFE_MS,
  PATIENCE,
  type Verdict,
} from '../shared/driver.js';
import { Lanes } from '../shared/lanes.js';
import type { Connection } from './connection.js';
import { isRedirection, isRefusal, isUnknownScript } from './errors.js';
import { SCRIPT } from './script.js';
import { decode, type Reply, isEmptyReply, isTurnedBack } from './reply.js';
import { encode } from './wire.js';

const SCRIPT_SHA = hash('sha1', SCRIPT);

const RETRY_PAUSE_MS = 10;

/** Waits before another attempt, without keeping the process alive. */
export function pause(): Promise<void> {
  return sleep(RETRY_PAUSE_MS, undefined, { ref: false });
}

/** One batch, as far as it has come. */
interface Flight {
  readonly calls: readonly Call[];
  readonly serial: number;
  readonly laneKey: string;
  /** How long after the batch's deadline its lane keeps its reply. */
  readonly laneLifeMs: number;
  readonly isMixed: boolean;
  /** By the server's clock. */
  laneExpiry: number;
  /** Whether a copy may have run unheard, or may yet. */
  isInDoubt: boolean;
  /** Present once it has taken effect, even if nobody waited for that any more. */
  reply: Reply | undefined;
}

/**
 * Takes each batch to the server as one script call, which is safe to run twice.
 *
 * A batch in flight has a lane to itself: a key in which the script keeps its reply. A second run
 * finds that reply, or a later batch's, or that its deadline has passed, and so does nothing.
 */
export class BatchSender {
  private readonly lanes = new Lanes();
  private readonly patienceMs: number;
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
    const lane = this.lanes.take();
    const flight: Flight = {
      calls,
      serial: lane.serial,
      laneKey: `${this.prefix}{${tag}}${lane.name}`,
      laneLifeMs: calls.some(({ movesQuota }) => movesQuota) ? LANE_LIFE_MS : this.patienceMs,
      isMixed: slots === 'mixed',
      laneExpiry: 0,
      isInDoubt: false,
      reply: undefined,
    };
    let isOver = false;
    delivery.noteInquiry(async (asking) => {
      // Part of a merged batch may be given up while the rest is still tried.
      if (!isOver && !delivery.isAbandoned) throw new Error('the batch is still on its way');
      return this.inquire(flight, asking);
    });
    try {
      return await this.fly(flight, delivery, true);
    } finally {
      isOver = true;
      if (!flight.isInDoubt && !delivery.isAbandoned) this.lanes.free(lane);
    }
  }

  /**
   * Sends an empty batch under the same serial. That gets the batch's reply if it has run. If not, it
   * takes the batch's place in the lane, and a copy that is still on its way will do nothing.
   */
  private async inquire(flight: Flight, delivery: Delivery): Promise<Verdict<Call[]>> {
    const empty: Flight = { ...flight, calls: [], isMixed: false, isInDoubt: false };
    if (!flight.reply && flight.isInDoubt) await this.fly(empty, delivery, false);
    const reply = flight.reply ?? empty.reply;
    if (!reply) return 'unapplied';
    if (isEmptyReply(reply)) {
      return !flight.isInDoubt || Number(reply[0]) < flight.laneExpiry ? 'unapplied' : 'unknown';
    }
    const copies = flight.calls.map((call) => call.copy());
    decode(copies, reply);
    return copies;
  }

  /** @param isOwnReply False if the reply may be one that the lane has kept from long ago. */
  private async fly(flight: Flight, delivery: Delivery, isOwnReply: boolean): Promise<boolean> {
    const { connection, patienceMs } = this;
    const { calls, serial, laneKey, isMixed } = flight;
    let bySource = false;
    // While a copy may have run unheard the deadline stands, so that no later copy can run after
    // that one's reply has expired from the lane.
    let isInDoubt = false;
    let sentAt = 0;
    let deadline = 0;
    while (!delivery.isAbandoned) {
      if (isMixed && !isInDoubt && (sentAt > 0 || !connection.isReady())) return false;
      if (!connection.isReady() || this.isStuck()) {
        connection.wake?.();
        await pause();
        continue;
      }
      if (!isInDoubt) {
        sentAt = performance.now();
        deadline = Math.ceil(sentAt + this.clockOffset) + patienceMs;
      }
      const laneExpiry = (flight.laneExpiry = deadline + flight.laneLifeMs);
      const { keys, input } = encode(calls, {
        serial,
        deadline,
        expectedTime: performance.now() + this.clockOffset,
        now: delivery.now,
        laneKey,
      });
      const declared = isMixed ? [laneKey] : keys;
      const args = [input, String(laneExpiry), ...(isMixed ? keys : [])];
      const resendCount = connection.resendCount();
      const sent = (this.latest = { delivery, at: performance.now(), resendCount });
      delivery.noteDoubt((flight.isInDoubt = true));
      let reply: Reply;
      try {
        reply = await (bySource
          ? connection.run('eval', SCRIPT, declared, args)
          : connection.run('evalsha', SCRIPT_SHA, declared, args));
      } catch (error) {
        isInDoubt ||= !isRefusal(error) || connection.resendCount() !== resendCount;
        delivery.noteDoubt((flight.isInDoubt = isInDoubt));
        const isMoving = connection.isCluster && isRedirection(error);
        if (isUnknownScript(error) && !bySource) bySource = true;
        else if (!isMoving) throw error;
        delivery.heard();
        if (isMoving) await pause();
        continue;
      } finally {
        if (this.latest === sent) this.latest = undefined;
      }
      const serverTime = Number(reply[0]);
      const isFresh = isTurnedBack(reply) || isOwnReply;
      if (isFresh && !delivery.isAbandoned) this.clockOffset = serverTime - performance.now();
      if (!isTurnedBack(reply)) {
        flight.reply = reply;
        flight.isInDoubt = false;
        if (delivery.isAbandoned) break;
        decode(calls, reply);
        return true;
      }

      // The lane shows that no copy ran, unless it may have expired.
      isInDoubt ||= connection.resendCount() !== resendCount;
      if (isInDoubt && serverTime >= laneExpiry && performance.now() - sentAt >= patienceMs) {
        throw new Error('a batch reached the server too late to be tried again');
      }
      // Until the deadline, a copy that was held up on its way can still run.
      isInDoubt &&= serverTime <= deadline;
      delivery.noteDoubt((flight.isInDoubt = isInDoubt));
      if (delivery.isAbandoned) break;
      delivery.heard();
      if (isInDoubt) await pause();
    }
    throw new Error('the batch was abandoned');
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
