import { readChoice, unquoteFlag } from '../../core/loose-input.js';
import { decisionOf, leadOf } from '../../limiter/decision.js';
import type { CallSoFar } from '../../limiter/terms.js';
import type { View } from '../../policy/early-request.js';
import type { RuleClaim } from '../../policy/rule.js';
import type { HeaderTarget } from '../transport.js';
import { type HeaderFunction, HeaderFunctions } from './header-function.js';
import {
  type HeaderStyle,
  type HeaderWriter,
  isShown,
  legacy,
  openai,
  standard,
  writeRetryHeaders,
} from './styles.js';

const WRITERS: Record<HeaderStyle, HeaderWriter> = { standard, legacy, openai };

/** A decision as its headers need to know it. */
interface Reported extends CallSoFar {
  /** Whether a request may cost something other than 1. */
  readonly hasCost: boolean;
}

/** The headers that tell a client how its limits stand. */
export class LimitHeaders {
  /** What each header means, by its name. */
  readonly descriptions: Record<string, string> = {};
  private readonly writers: HeaderWriter[];
  private readonly functions: HeaderFunctions | undefined;
  /** What `beforeRouting` decided for each response. Absent in an app without it. */
  private standing: WeakMap<HeaderTarget, readonly RuleClaim[]> | undefined;
  /** The calls that each response answers, as the root fields of a GraphQL query. */
  private readonly sharing = new WeakMap<
    HeaderTarget,
    { all: Set<Reported>; tightest: Reported }
  >();

  /** @param option The `headers` option. It throws if that is bad. */
  constructor(option: unknown = 'standard', onFault: (where: string, error: unknown) => void) {
    const flag = unquoteFlag(option);
    const given = typeof flag === 'boolean' ? (flag ? ['standard'] : []) : option;
    const entries: unknown[] = typeof given === 'string' ? given.split(',') : [given].flat();
    const functions = entries.filter(
      (entry): entry is HeaderFunction => typeof entry === 'function',
    );
    const names = Object.keys(WRITERS) as HeaderStyle[];
    const subject = 'The headers option, unless it is false or a function,';
    const styles = entries.filter((entry) => typeof entry !== 'function');
    this.writers = [...new Set(styles.map((style) => WRITERS[readChoice(style, names, subject)]))];
    this.functions = functions.length > 0 ? new HeaderFunctions(functions, onFault) : undefined;
    for (const writer of this.writers) Object.assign(this.descriptions, writer.descriptions);
  }

  get isOn(): boolean {
    return this.writers.length > 0 || this.hasFunctions;
  }

  get hasFunctions(): boolean {
    return this.functions !== undefined;
  }

  /** Has these limits shown beside any that are written to the response later. */
  keep(claims: readonly RuleClaim[], response: HeaderTarget): void {
    (this.standing ??= new WeakMap()).set(response, claims);
  }

  /**
   * Returns false if a function of the app has to be asked again after its guards.
   *
   * @param isRewrite Whether the response has headers of an earlier state of this decision.
   */
  write(reported: Reported, response: HeaderTarget, isRewrite: boolean, retryAfterMs = 0): boolean {
    if (retryAfterMs > 0) writeRetryHeaders(retryAfterMs, response);
    const earlier = this.standing?.get(response);
    if (isRewrite || earlier) this.remove(response);
    let claims = reported.claims.every(isShown) ? reported.claims : reported.claims.filter(isShown);
    if (earlier) claims = together(earlier.filter(isShown), claims);
    if (claims.length === 0) return true;
    for (const writer of this.writers) writer.write(claims, reported.hasCost, response);
    return this.functions?.write(decisionOf(claims), reported.view as View, response) ?? true;
  }

  /**
   * For one of several calls that a response answers. Its headers show the call that was refused
   * with the longest wait, or else the one with least left.
   *
   * @param hasLoosened Whether limits have been lifted from the call since it was last written.
   */
  writeTightest(call: Reported, response: HeaderTarget, hasLoosened: boolean): boolean {
    if (!this.isOn) return true;
    const calls = this.sharing.get(response) ?? { all: new Set(), tightest: call };
    this.sharing.set(response, calls);
    calls.all.add(call);
    const rivals = hasLoosened && call === calls.tightest ? calls.all : [call];
    for (const rival of rivals) if (isTighter(rival, calls.tightest)) calls.tightest = rival;
    return (calls.tightest !== call && !hasLoosened) || this.write(calls.tightest, response, true);
  }

  private remove(response: HeaderTarget): void {
    for (const name in this.descriptions) response.removeHeader(name);
    this.functions?.remove(response);
  }
}

/** A name stands once in a header. Of two limits that share one, the tighter is shown. */
function together(earlier: readonly RuleClaim[], later: readonly RuleClaim[]): RuleClaim[] {
  const claims = [...earlier];
  for (const claim of later) {
    const at = earlier.findIndex(({ rule }) => rule.name === claim.rule.name);
    if (at < 0) claims.push(claim);
    else claims[at] = leadOf([claim, earlier[at]]) as RuleClaim;
  }
  return claims;
}

function isTighter(call: Reported, other: Reported): boolean {
  const [lead, otherLead] = [call, other].map(({ claims }) => leadOf(claims.filter(isShown)));
  return !!lead && (!otherLead || leadOf([otherLead, lead]) !== otherLead);
}
