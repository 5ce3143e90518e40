import { readCalendar } from '../core/calendar.js';
import { andThen, type MaybePromise, type Pending } from '../core/maybe-promise.js';
import { GLOBAL_KEY } from '../stores/claim.js';
import { keyFromFunction, keyOfUser } from './caller-key.js';
import { CompiledPolicy, type Resolvable } from './compiled-policy.js';
import { EarlyRequest, LATER, type View } from './early-request.js';
import { checkAlerts, readAmount, readBurst } from './read-limit.js';
import type { FromRequest, RateLimitRequest } from './request.js';
import { type Allowance, claimFor, QUESTIONS, type Rule, type RuleClaim } from './rule.js';

/** A `skip` that is asked by itself: the module's, or that of a limit which was charged early. */
export class Exemption {
  /** @param rule Absent for the module's, which lifts every limit. */
  constructor(
    readonly skip: FromRequest<unknown>,
    readonly dryRun: boolean,
    readonly rule?: Rule,
  ) {}
}

export type Step = Resolvable | Exemption;

export interface ResolutionOptions {
  /** Whether a limit waits for the app's guards whatever the request. */
  isLate?(rule: Rule): boolean;
  /** For calls that act on a key whether or not a request of its would count. */
  readonly ignoresSkip?: boolean;
  /** The view that a `skip` gets, where no guards follow. One that it stops counts as false. */
  viewForSkip?(view: View): View;
}

/** What the steps of one pass have come to. */
export interface Resolution {
  readonly request: View;
  readonly options: ResolutionOptions;
  /** Whether the app's guards are still to run. */
  readonly isEarly: boolean;
  readonly claims: RuleClaim[];
  /** What has to wait for them. */
  late: Step[] | undefined;
  /** What an {@link Exemption} has lifted. */
  lifted: Rule[] | 'all' | undefined;
  /** Whether a quota's own `skip` has left it out. */
  skipsQuota: boolean;
  /** What functions threw. The other limits are still resolved, so the attempt can be counted. */
  faults: { error: unknown; isDryRun: boolean }[] | undefined;
}

/** What a rule's functions have answered so far. */
type Answers = Partial<Allowance> & { key?: string };

type Question = (typeof QUESTIONS)[number];

/** Works out the claims of one request. It is synchronous unless a user's function is not. */
export function resolve(
  steps: readonly Step[],
  request: View,
  options: ResolutionOptions,
  found: Resolution = {
    request,
    options,
    isEarly: request instanceof EarlyRequest,
    claims: [],
    late: undefined,
    lifted: undefined,
    skipsQuota: false,
    faults: undefined,
  },
): MaybePromise<Resolution> {
  for (let index = 0; index < steps.length && found.lifted !== 'all'; index++) {
    const step = steps[index];
    let asking: Pending = undefined;
    try {
      if (step instanceof CompiledPolicy) asking = addPolicy(found, step);
      else if (step instanceof Exemption) asking = addExemption(found, step);
      else if (found.isEarly && options.isLate?.(step)) (found.late ??= []).push(step);
      else if (step.asks) asking = addRule(found, step, {}, QUESTIONS);
      else addClaim(found, step, step as Allowance);
    } catch (error) {
      noteFault(found, step, error);
    }
    if (!asking) continue;
    return asking
      .catch((error: unknown) => noteFault(found, step, error))
      .then(() => resolve(steps.slice(index + 1), request, options, found));
  }
  return found;
}

function noteFault(found: Resolution, step: Step, error: unknown): void {
  const isDryRun = step instanceof CompiledPolicy ? step.scope.dryRun : step.dryRun;
  (found.faults ??= []).push({ error, isDryRun });
}

function postpone(found: Resolution, step: Step): void {
  if (found.isEarly) (found.late ??= []).push(step);
}

function askSkip({ request, options }: Resolution, skip: FromRequest<unknown>): unknown {
  return EarlyRequest.ask(skip, options.viewForSkip?.(request) ?? request);
}

function addPolicy(found: Resolution, policy: CompiledPolicy): Pending {
  return andThen(
    EarlyRequest.ask(policy.choose as FromRequest<unknown>, found.request),
    (chosen: unknown) => {
      if (chosen === LATER) return postpone(found, policy);
      const resolving = resolve(policy.rulesFor(chosen), found.request, found.options, found);
      return resolving instanceof Promise ? resolving : undefined;
    },
  ) as Pending;
}

function addExemption(found: Resolution, exemption: Exemption): Pending {
  return andThen(askSkip(found, exemption.skip), (isSkipped: unknown) => {
    const { rule } = exemption;
    if (isSkipped === LATER) postpone(found, exemption);
    else if (isSkipped) found.lifted = rule ? [...((found.lifted ?? []) as Rule[]), rule] : 'all';
  });
}

/** Asks a rule's functions in turn, until one lifts the rule or sets it aside. */
function addRule(
  found: Resolution,
  rule: Rule,
  answers: Answers,
  fields: readonly Question[],
): Pending {
  for (let index = 0; index < fields.length; index++) {
    const field = fields[index];
    const question = rule[field];
    if (typeof question !== 'function' || (field === 'skip' && found.options.ignoresSkip)) continue;
    const answer =
      field === 'skip' ? askSkip(found, question) : EarlyRequest.ask(question, found.request);
    if (answer instanceof Promise) {
      return answer.then((value) => {
        const applies = accept(found, rule, answers, field, value);
        return applies ? addRule(found, rule, answers, fields.slice(index + 1)) : undefined;
      });
    }
    if (!accept(found, rule, answers, field, answer)) return;
  }
  const { amount = rule.amount, burst = rule.burst, period = rule.period, key } = answers;
  addClaim(found, rule, { amount, burst, period } as Allowance, key);
}

/** Notes one answer, and returns whether the rule still applies now. */
function accept(
  found: Resolution,
  rule: Rule,
  answers: Answers,
  field: Question,
  answer: unknown,
): boolean {
  const { place } = rule.scope;
  let isLate = answer === LATER;
  if (field === 'skip') {
    if (isLate)
      postpone(found, new Exemption(rule.skip as FromRequest<unknown>, rule.dryRun, rule));
    else if (answer && rule.period) found.skipsQuota = true;
    return isLate || !answer;
  }
  if (isLate) postpone(found, rule);
  else if (field === 'key') {
    answers.key = keyFromFunction(answer, rule);
    // Failures happen in the guards, so leaving out the key must not put their count off.
    isLate = answers.key === undefined && found.isEarly && rule.count !== 'failures';
    if (isLate) postpone(found, rule);
  } else if (field === 'amount') {
    const name = rule.holdsSlots ? 'concurrency' : 'limit';
    answers.amount = readAmount(answer, `${place}: the result of the ${name} function`);
  } else if (field === 'burst') {
    answers.burst = readBurst(answer, `${place}: the result of the burst function`);
  } else {
    answers.period = readCalendar(answer, `${place}: the result of the period function`);
    checkAlerts(answers.period, rule.alertAt, place);
  }
  return !isLate;
}

function addClaim(
  { request, claims }: Resolution,
  rule: Rule,
  allowance: Allowance,
  key?: string,
): void {
  if (rule.key === 'global') key = GLOBAL_KEY;
  else if (rule.key === 'user') key = keyOfUser((request as RateLimitRequest).user, rule);
  const isAddress = key === undefined && rule.key !== 'ip';
  key ??= request instanceof EarlyRequest ? (request.read('ip') as string) : request.ip;
  claims.push(claimFor(rule, allowance, key, isAddress));
}
