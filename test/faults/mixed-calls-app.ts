import { setImmediate } from 'node:timers';
import { setTimeout as sleep } from 'node:timers/promises';
import {
  type Decision,
  type LimiterService,
  RateLimitException,
  type RateLimitOptions,
} from 'nestjs-token-limiter';
import { type Call, callStream } from '../support/workload/generate.js';
import { Ledger } from './mixed-calls-ledger.js';

const ROOMY = { key: 'user', limit: 20_000, window: '366d', unit: 'tokens' } as const;

/** Each has one limit, so that an event's policy names it. No window ends during a run. */
export const POLICIES = {
  sliding: ROOMY,
  fixed: { ...ROOMY, algorithm: 'fixed-window' },
  bucket: { ...ROOMY, algorithm: 'token-bucket' },
  org: { ...ROOMY, key: ({ user }) => user.org },
  quota: { key: 'user', limit: 20_000, unit: 'tokens', period: 'year', onStoreError: 'local' },
  prepaid: { key: 'user', limit: 20_000, unit: 'tokens', period: 'lifetime' },
  wallet: { key: 'user', limit: 20_000, unit: 'tokens', period: 'lifetime' },
  slots: { key: 'user', concurrency: 3 },
  tight: { key: 'user', limit: 3, window: '366d' },
  login: { key: 'user', limit: 1, window: '366d', blockFor: '1d' },
} satisfies RateLimitOptions['policies'];

const PLANS = [
  ['sliding'],
  ['fixed', 'org'],
  ['bucket', 'slots'],
  ['quota', 'sliding'],
  ['prepaid', 'fixed'],
];

/** How often a caller makes each call, and then each on a reservation that it holds. */
const VERBS = { reserve: 36, tryConsume: 12, block: 3, recordUsage: 8, refund: 4 };
const FOLLOW_UPS = { extend: 9, settle: 8, cancel: 1 };

/** What all the apps of one run write down. */
export class Books {
  readonly ledger = new Ledger();
  readonly violations: string[] = [];
  /** The keys of `login` that an app has blocked, and those whose block it reported lost. */
  readonly blocked = new Set<string>();
  readonly lostBlocks = new Set<string>();
  /** Every adjustment, to be repeated until one call of it has been answered. */
  readonly adjustments: {
    method: 'recordUsage' | 'refund';
    key: string;
    cost: number;
    id: string;
  }[] = [];
  readonly counts = { calls: 0, local: 0, inDoubt: 0, lost: 0, outages: 0 };

  /** Keys move on as the run goes, so that the doubt about any one stays small. */
  keyFor(caller: number, kind: string, spread: number) {
    return `${kind}-${Math.floor(this.counts.calls / 100) * spread + (caller % (spread * 2))}`;
  }
}

/** One app's share of the traffic. */
export class Traffic {
  isStopped = false;

  private outages = 0;
  /** The keys that the store has told this app are spent or blocked, for good. */
  private readonly knownSpent = new Set<string>();

  constructor(
    private readonly limiter: LimiterService,
    private readonly books: Books,
  ) {
    limiter.events$.subscribe((event) => {
      if (event.type === 'store-down') {
        this.outages++;
        books.counts.outages++;
      }
      if (event.type !== 'correction-lost') return;
      books.counts.lost++;
      if (event.cost === 0) books.lostBlocks.add(event.key);
      else books.ledger.lose(event.policy, event.key, event.cost);
    });
  }

  async run(seed: number) {
    const nextCall = callStream(seed, VERBS);
    const nextFollowUp = callStream(seed + 1, FOLLOW_UPS);
    while (!this.isStopped) {
      const call = nextCall();
      if (call.verb === 'reserve') await this.reserve(call, nextFollowUp);
      else if (call.verb === 'tryConsume') await this.spend(call);
      else if (call.verb === 'block') await this.block(call);
      else await this.adjust(call);
      await sleep(call.pick % 8);
    }
  }

  async reserve({ caller, cost: estimate, pick }: Call, nextFollowUp: () => Call) {
    const { books, limiter } = this;
    const plan = PLANS[pick % PLANS.length];
    const user = { id: books.keyFor(caller, 'user', 10), org: books.keyFor(pick, 'org', 4) };
    const keyOf = (policy: string) => (policy === 'org' ? user.org : user.id);
    const metered = plan.filter((policy) => policy !== 'slots');
    const costs = (policies: string[], cost: number) =>
      policies.map((policy) => [policy, keyOf(policy), policy === 'slots' ? 1 : cost] as const);

    let held = 1 + estimate;
    const reservation = await this.charge(
      costs(plan, held),
      () => limiter.reserve(plan, { user }, { cost: held }),
      ({ decision }) => decision,
    );
    if (!reservation) return;
    let next = nextFollowUp();
    for (; next.verb === 'extend' && !this.isStopped; next = nextFollowUp()) {
      await sleep(next.pick % 20);
      const more = 1 + next.cost;
      const extend = () => reservation.extend(more);
      if (await this.charge(costs(metered, more), extend, (decision) => decision)) held += more;
    }
    await sleep(next.pick % 20);

    // Nobody waits for a settle, so a shutdown finds some under way. One in ten never comes.
    const isForgotten = next.caller % 10 === 0;
    const actual = isForgotten ? held : next.verb === 'cancel' ? 0 : next.pick % (2 * held);
    for (const policy of metered) books.ledger.spend(policy, keyOf(policy), actual);
    if (!isForgotten)
      void (next.verb === 'cancel' ? reservation.cancel() : reservation.settle(actual));
    if (plan.includes('slots')) books.ledger.doubt('slots', user.id, isForgotten ? 1 : 0, false);
  }

  async spend({ caller, pick }: Call) {
    const policy = pick % 2 === 0 ? 'tight' : 'login';
    const key = this.books.keyFor(caller, policy, 1);
    const wasKnown = this.knownSpent.has(key);
    let decision: Decision | undefined;
    const consume = async () => (decision = await this.limiter.tryConsume(policy, key));
    if (await this.charge([[policy, key, 1]], consume, (made) => made)) {
      this.books.ledger.spend(policy, key, 1);
      if (wasKnown) this.books.violations.push(`${key} was admitted, though known to be spent`);
    }
    if (decision?.remaining === 0 && !decision.degraded) this.knownSpent.add(key);
    if (decision?.allowed === false && policy === 'login') this.books.blocked.add(key);
  }

  async block({ caller }: Call) {
    const key = this.books.keyFor(caller, 'login', 1);
    if (!(await unlessDown(this.limiter.block('login', key, '1d').then(() => true)))) return;
    this.knownSpent.add(key);
    this.books.blocked.add(key);
  }

  /** Makes a new adjustment, or repeats one of any app's. */
  async adjust(call: Call) {
    const { adjustments, ledger } = this.books;
    const isRepeat = adjustments.length > 0 && call.pick % 2 === 0;
    if (!isRepeat) {
      const method = call.verb === 'refund' ? 'refund' : 'recordUsage';
      const [key, cost] = [WALLETS[call.caller % WALLETS.length], 1 + call.cost];
      adjustments.push({ method, key, cost, id: `adjustment-${adjustments.length}` });
      ledger.spend('wallet', key, method === 'refund' ? -cost : cost);
    }
    const back = isRepeat ? call.caller % Math.min(adjustments.length, 10) : 0;
    const { method, key, cost, id } = adjustments[adjustments.length - 1 - back];
    await unlessDown(this.limiter[method]('wallet', key, { cost, id }));
  }

  /** Makes a charge, notes whether its fate is in doubt, and returns its result if it was admitted. */
  private async charge<T>(
    costs: (readonly [policy: string, key: string, cost: number])[],
    call: () => Promise<T>,
    decisionOf: (result: T) => Decision,
  ): Promise<T | undefined> {
    const { counts, ledger } = this.books;
    const outagesBefore = this.outages;
    let hasWaited = false;
    setImmediate(() => (hasWaited = true));
    let result: T | undefined;
    let decision: Decision | undefined;
    try {
      result = await unlessDown(call());
      decision = result && decisionOf(result);
    } catch (error) {
      if (!(error instanceof RateLimitException)) throw error;
      decision = error.decision;
    }
    const isAnswered = decision?.degraded === false;
    // What an app answers at once, it has not sent.
    const isInDoubt = !isAnswered && (hasWaited || this.outages !== outagesBefore);
    counts.calls++;
    if (decision?.degraded) counts.local++;
    if (isInDoubt) counts.inDoubt++;
    for (const [policy, key, cost] of costs) {
      ledger.doubt(policy, key, isInDoubt ? cost : 0, decision?.allowed === true);
    }
    return decision?.allowed ? result : undefined;
  }
}

/** They are filled beforehand, so that no refund is cut short. */
export const WALLETS = ['wallet-0', 'wallet-1', 'wallet-2'];

/** Resolves with undefined for a 503. */
export function unlessDown<T>(call: Promise<T>): Promise<T | undefined> {
  return call.catch((error) => {
    if (error.status !== 503) throw error;
    return undefined;
  });
}
