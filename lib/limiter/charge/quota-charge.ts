import type { Rule, RuleClaim } from '../../policy/rule.js';
import type { Hold } from '../../stores/holds/book.js';
import type { QuotaClaim, TicketTerms } from '../../stores/holds/quota-claim.js';
import { LimitCharge, withOneMore } from './limit-charge.js';
import { amountOwed, type Facts, isFinal } from './owed.js';

/**
 * What one call holds and has paid on one quota. Until its cost is final it only holds. One settle
 * then releases the holds and adds the cost to the use, and a further one may correct that.
 */
export class QuotaCharge extends LimitCharge {
  declare readonly claim: QuotaClaim<Rule>;
  /** The answer to its latest cost, once the store has taken that or it is no longer waited for. */
  taken: QuotaClaim<Rule> | undefined = undefined;

  /** Its part of the quota's use. */
  private paid = 0;
  private holds: Hold[] = [];
  /** Their sum, with what an outage let through uncounted. */
  private onHold = 0;
  /** Present until it is settled, for a call with an id. That holds the estimate. */
  private ticket: TicketTerms | undefined = this.claim.ticket;
  /** A cost that the store has not taken yet. The next one waits, so that they arrive in order. */
  private underWay: QuotaClaim<Rule> | undefined = undefined;

  /** Whether the store has taken all that it is owed, or that is no longer waited for. */
  override get isTaken(): boolean {
    return !this.underWay && !this.ticket && this.onHold === 0 && this.paid === this.held;
  }

  override get isWatched(): boolean {
    if (this.onHold > 0 || this.underWay) return true;
    return !this.ticket && super.isWatched;
  }

  override add(claim: QuotaClaim<Rule>): this {
    const before = this.held;
    super.add(claim);
    if (claim.spending === 'final') this.paid += this.held - before;
    else if (!claim.ticket) this.onHold += this.held - before;
    return this;
  }

  override correct(facts: Readonly<Facts>, claims: readonly RuleClaim[]): readonly RuleClaim[] {
    this.expect(amountOwed(this, facts));
    if (this.underWay) return claims;
    const claim = this.settlement(facts);
    if (!claim) return claims;
    claim.releases = this.holds;
    this.holds = [];
    this.onHold = claim.spending === 'final' ? 0 : claim.cost;
    return withOneMore(claims, claim);
  }

  override arrival(): Promise<unknown> | undefined {
    const { underWay } = this;
    return underWay?.late?.then((answer) => {
      if (this.underWay !== underWay) return;
      if (answer) underWay.takeAnswer(answer);
      this.noteTaken(underWay);
    });
  }

  protected override keep(answer: QuotaClaim<Rule>): void {
    this.answer = answer;
    if (answer.hold) this.holds.push(answer.hold);
    if (answer.spending !== 'final') return;
    if (answer.late) this.underWay = answer;
    else this.noteTaken(answer);
  }

  /** The claim that brings the store to what is owed, if that takes one. */
  private settlement(facts: Readonly<Facts>): QuotaClaim<Rule> | undefined {
    const { claim, held, paid, onHold, ticket } = this;
    const isClosed = facts.state === 'settled' || facts.state === 'void';
    if (ticket && !isClosed) {
      // It never pays its estimate. Once no cost is expected, only its extensions are let go.
      const beyond = facts.state === 'held' ? Math.max(held - claim.cost, 0) : 0;
      return beyond === onHold ? undefined : claim.another(beyond);
    }
    if (!isFinal(this.rule, facts)) {
      const unpaid = Math.max(held - paid, 0);
      return unpaid === onHold ? undefined : claim.another(unpaid);
    }
    if (held === paid && onHold === 0 && !ticket) return undefined;
    const settle = (this.underWay = claim.another(held - paid, 'final'));
    settle.ticket = ticket && { id: ticket.id, cancels: facts.state === 'void' };
    this.paid = held;
    this.ticket = undefined;
    return settle;
  }

  private noteTaken(answer: QuotaClaim<Rule>): void {
    this.underWay = undefined;
    this.taken = answer;
  }
}
