import { isDeepStrictEqual } from 'node:util';
import type { PolicyLimiter, RateLimitEvent, Reservation } from 'nestjs-token-limiter';
import { expect } from 'vitest';
import { type Call, type Scenario, type Step } from './generate.js';
import { type Plan, policyOf } from './policy.js';
import type { Stage } from './stage.js';

const CALLERS = ['ann', 'ann', 'ann', 'bob'];
export const callerOf = ({ caller }: Call) => CALLERS[caller % CALLERS.length];

/** One step, and all that a user could see of it. Its `turn` is 0 or 1. */
export type Moment = Awaited<ReturnType<Player['look']>>;

/** Plays each scenario on both stages, and expects the same. Returns the moments of each. */
export async function expectSamePlay(
  name: string,
  scenarios: Scenario[],
  stages: { reference: Stage; tested: Stage },
) {
  const played: Moment[][] = [];
  for (const [index, scenario] of scenarios.entries()) {
    const expected = await new Player(scenario, `${name}-${index}`, stages.reference).play();
    const found = await new Player(scenario, `${name}-${index}`, stages.tested).play();
    const setup = JSON.stringify({ index, ...scenario, steps: undefined });
    for (const [at, moment] of found.entries()) {
      // Far quicker than `expect`, which is left to describe a difference.
      if (isDeepStrictEqual(moment.seen, expected[at].seen)) continue;
      const { calls, now, turn } = moment;
      const where = `Moment ${at}, ${JSON.stringify({ now, turn, calls })} of ${setup}`;
      expect(moment.seen, where).toEqual(expected[at].seen);
    }
    played.push(found);
  }
  return played;
}

class Player {
  private turn = 0;
  private plan: Plan;
  private limiters: PolicyLimiter[] = [];
  /** A reservation stays with the process that made it, whoever has the turn. */
  private readonly open: { reservation: Reservation; isExtended?: true }[] = [];
  private readonly alerts: Extract<RateLimitEvent, { type: 'alert' }>[] = [];

  constructor(
    private readonly scenario: Scenario,
    private readonly name: string,
    private readonly stage: Stage,
  ) {
    const { start, timeZone, anchorFromStartMs } = scenario;
    stage.clock.now = start;
    this.plan = { share: 1, timeZone, anchor: this.dateIn(anchorFromStartMs) };
    this.changePlan({});
  }

  async play() {
    const { features, steps } = this.scenario;
    const listeners = (features.includes('alerts') ? this.stage.processes : []).map(({ limiter }) =>
      limiter.events$.subscribe((event) => event.type === 'alert' && this.alerts.push(event)),
    );
    const moments: Moment[] = [];
    for (const step of steps) {
      this.prepare(step);
      // A settle waits for a renewal of its hold, and would lose its place in a burst.
      if (step.calls.length > 1 && features.includes('quotas'))
        await Promise.all(CALLERS.slice(-2).map((each) => this.limiterOf(this.turn).usage(each)));
      moments.push(await this.make(step.calls));
    }
    for (const listener of listeners) listener.unsubscribe();
    return moments;
  }

  /** Asks what the calls have left behind, through the other process if that may look. */
  async look(calls: Call[], answers: unknown[]) {
    const { features, peekCost } = this.scenario;
    const limiter = this.limiterOf(1 - this.turn);
    // Another process must see what one has written. One alone must not mix its callers up.
    const caller = features.includes('turns') ? callerOf(calls[0]) : CALLERS[0];
    const after = features.includes('quotas')
      ? (await limiter.usage(caller)).map((entry) => ({ ...entry, held: entry.held ?? 0 }))
      : this.stage.view(await limiter.peek(caller, { cost: peekCost }));
    const alerts = this.alerts
      .splice(0)
      .sort((a, b) => a.name.localeCompare(b.name) || a.share - b.share);
    const seen = { answers, after, alerts };
    return { now: this.stage.clock.now, turn: this.turn, calls, seen };
  }

  private prepare({ passesTurn, moveMs, newZone, newAnchor }: Step) {
    if (passesTurn) this.turn = 1 - this.turn;
    const { clock } = this.stage;
    clock.now = Math.max(clock.now + moveMs, 0);
    if (newZone) this.changePlan({ timeZone: newZone });
    if (newAnchor) this.changePlan({ anchor: this.dateIn(newAnchor.fromNowMs) });
  }

  private async make(calls: Call[]) {
    const results = await Promise.all(calls.map(async (call) => this.perform(call, calls.length)));
    // Reservations are listed in the order of the calls, since that of the answers may differ.
    const answers = results.map((result) => {
      if (typeof result !== 'object') return result;
      if ('settle' in result) this.open.push({ reservation: result });
      return this.stage.view('settle' in result ? result.decision : result);
    });
    if (this.scenario.features.includes('prompt settles'))
      await this.open.pop()?.reservation.settle(1 + (calls[0].pick % 40));
    return this.look(calls, answers);
  }

  private perform(call: Call, callsInStep: number) {
    const { verb, cost, pick, id, chargedMsAgo, only } = call;
    const limiter = this.limiterOf(this.turn);
    const caller = callerOf(call);
    switch (verb) {
      case 'peek':
      case 'tryConsume':
        return limiter[verb](caller, { cost });
      case 'consume':
      case 'reserve':
        return limiter[verb](caller, { cost }).catch(decisionOfRefusal);
      case 'hold': {
        const holdFor = `${1 + (pick % 50)}h`;
        return limiter.reserve(caller, { cost, id: pick % 30, holdFor }).catch(decisionOrSettled);
      }
      case 'finish':
        return limiter.settle(caller, { cost: pick % 7 === 0 ? 0 : cost, id: pick % 30 });
      case 'recordUsage':
        return limiter.recordUsage(caller, { cost, id });
      case 'refund': {
        const chargedAt = this.dateIn(chargedMsAgo && -chargedMsAgo);
        return limiter.refund(caller, { cost, id, chargedAt });
      }
      case 'reset':
        return limiter.reset(caller, only && { only });
      case 'block':
        return limiter.block(caller, `${call.blockMs}ms`, only && { only });
      case 'resize':
        return this.changePlan({ share: 1 - pick / 2000 });
    }
    const held = this.open[pick % this.open.length];
    // What follows an extension waits for it, and so has no fixed place in a burst.
    if (!held || (callsInStep > 1 && held.isExtended)) return undefined;
    if (verb === 'extend') {
      held.isExtended = true;
      return held.reservation.extend(cost);
    }
    this.open.splice(this.open.indexOf(held), 1);
    return verb === 'cancel' ? held.reservation.cancel() : held.reservation.settle(cost);
  }

  private changePlan(changes: Partial<Plan>) {
    this.plan = { ...this.plan, ...changes };
    const policy = policyOf(this.scenario, this.plan);
    this.limiters = this.stage.processes.map(({ factory }) => factory.create(this.name, policy));
  }

  /** A process that is alone has every turn. */
  private limiterOf(turn: number) {
    return this.limiters[turn % this.limiters.length];
  }

  private dateIn(ms: number | undefined) {
    return ms === undefined ? undefined : new Date(this.stage.clock.now + ms);
  }
}

function decisionOrSettled(error: Error) {
  return error.message.includes('has been settled') ? 'settled' : decisionOfRefusal(error);
}

/** By name, since each version has a class of its own. */
function decisionOfRefusal(error: any) {
  if (error.constructor.name === 'RateLimitException') return error.decision;
  throw error;
}
