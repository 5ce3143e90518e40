import type { RuleClaim } from '../../policy/rule-claim.js';

export interface InLine {
  /** Lower came earlier. */
  readonly ticket: number;
  /** Its claim on the budget of the line that it stands in. */
  claim: RuleClaim;
  /** Tells the first in line to try. */
  wake(): void;
}

export function lineIdOf({ budget, key }: RuleClaim): string {
  return budget.id + key;
}

/** The calls that wait for one key of one budget, in the order they came. */
export class Line {
  /** What all of them want between them. */
  totalCost = 0;
  private readonly members: InLine[] = [];

  constructor(readonly id: string) {}

  get first(): InLine | undefined {
    return this.members[0];
  }

  get length(): number {
    return this.members.length;
  }

  add(member: InLine): void {
    this.members.splice(this.placeOf(member), 0, member);
    this.totalCost += member.claim.cost;
  }

  remove(member: InLine): void {
    this.members.splice(this.placeOf(member), 1);
    this.totalCost -= member.claim.cost;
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
