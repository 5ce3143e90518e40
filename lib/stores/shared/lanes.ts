import { randomBytes } from 'node:crypto';

/** A key in which a batch notes, along with its writes, that it has taken effect. */
export interface Lane {
  readonly name: string;
  /** Rises with each batch of a process. */
  readonly serial: number;
}

/** Gives each batch in flight a lane to itself. */
export class Lanes {
  private readonly id = randomBytes(9).toString('base64url');
  private readonly unused: string[] = [];
  private count = 0;
  private serial = 0;

  take(): Lane {
    return { name: this.unused.pop() ?? `lane:${this.id}:${this.count++}`, serial: ++this.serial };
  }

  /** Not for the lane of a batch that is in doubt, which is the only evidence of its fate. */
  free({ name }: Lane): void {
    this.unused.push(name);
  }
}
