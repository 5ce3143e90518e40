/** A batch decided by a guess at the server's time is void if that is further behind than this. */
export const MAX_LAG_MS = 5;

/** Tells the server's time without asking, from its last reading. It runs a little behind. */
export class ServerClock {
  private offset: number | undefined;

  /** Absent if the server is too far away for a guess to arrive in time. */
  guess(): number | undefined {
    return this.offset === undefined ? undefined : Math.floor(performance.now() + this.offset);
  }

  /** Notes a reading that has just arrived, which was asked for at a `performance.now()`. */
  set(serverTime: number, askedAt: number): void {
    const now = performance.now();
    // The reading has lost its fraction, which can make up a millisecond of the lag.
    this.offset = now - askedAt < MAX_LAG_MS - 1 ? serverTime - now : undefined;
  }
}
