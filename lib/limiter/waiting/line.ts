import type { RuleClaim } from '../../policy/rule-claim.js';

export interface InLine {
  /** Lower came earlier. */
  readonly ticket: number;
  readonly claims: readonly RuleClaim[];
  /** Its claim on the budget of the line that it stands in. */
  claim: RuleClaim;
  /** Tells the first in line to try. */
  wake(): void;
}

const ignore = (): void => {};

/** The calls that wait for one key of one budget, in the order they came. */
export class Line {
  /** What is wanted by those who are known to stay. */
  promisedCost = 0;

  private readonly members: InLine[] = [];
  private readonly staying = new Set<InLine>();
  private attempt: Promise<void> | undefined;
  private lastVetting: Promise<void> = Promise.resolve();

  get first(): InLine | undefined {
    return this.members[0];
  }

  get length(): number {
    return this.members.length;
  }

  add(member: InLine): void {
    this.members.splice(this.placeOf(member), 0, member);
  }

  noteStaying(member: InLine): void {
    if (!this.staying.has(member)) this.promisedCost += member.claim.cost;
    this.staying.add(member);
  }

  remove(member: InLine): void {
    this.members.splice(this.placeOf(member), 1);
    if (this.staying.delete(member)) this.promisedCost -= member.claim.cost;
  }

  /** Notes that the first in line is being charged, until it has left or is known to stay. */
  during<T>(attempt: Promise<T>): Promise<T> {
    const end = (): void => {
      if (this.attempt === ended) this.attempt = undefined;
    };
    const ended: Promise<void> = (this.attempt = attempt.then(end, end));
    return attempt;
  }

  /**
   * Lets a newcomer judge its wait once `promisedCost` is all that is ahead of it: after those
   * before it have judged theirs, and while no charge is under way.
   */
  vet<T>(judge: () => Promise<T>): Promise<T> {
    const judged = this.lastVetting.then(async () => {
      while (this.attempt) await this.attempt;
      return judge();
    });
    this.lastVetting = judged.then(ignore, ignore);
    return judged;
  }

  private placeOf({ ticket }: InLine): number {
    let low = 0;
    for (let high = this.members.length; low < high;) {
      const middle = (low + high) >> 1;
      if (this.members[middle].ticket < ticket) low = middle + 1;
      else high = middle;
    }
    return low;
  }
}
