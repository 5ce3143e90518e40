import { invalid, show } from '../core/bounds.js';
import { isRecord } from '../core/loose-input.js';
import { remembering } from '../core/remembering.js';
import { CompiledPolicy } from '../policy/compiled-policy.js';
import { readName, type Scope } from '../policy/rule.js';
import { RuleCompiler } from '../policy/rule-compiler.js';

/** A handler, as far as its inline limits need to know it. */
export interface HandlerName {
  /** The same in every process. */
  id: string;
  /** `Class.method`. */
  label: string;
}

/** The app's policies. It compiles each where it was written, and looks up those with a name. */
export class PolicyBook {
  readonly named = new Map<string, CompiledPolicy>();
  readonly always: CompiledPolicy | undefined;
  private readonly default: unknown;
  private readonly compilerNamed = remembering(
    (label) =>
      new RuleCompiler({
        id: `policy ${label}`,
        place: `The policy ${show(label)}`,
        label,
        namePrefix: label,
        defaultUnit: 'tokens',
        dryRun: this.dryRun,
      }),
  );

  constructor(
    options: Record<string, unknown>,
    readonly dryRun: boolean,
  ) {
    const { policies = {}, always } = options;
    if (!isRecord(policies)) throw invalid('The policies option', 'an object by name', policies);
    for (const [name, policy] of Object.entries(policies)) {
      this.named.set(name, this.compileNamed(name, policy));
    }
    if (always !== undefined) {
      const place = 'The always option';
      const scope = { id: 'always', place, label: 'always', namePrefix: 'always' };
      this.always = this.compile(always, { ...scope, defaultUnit: 'requests' });
    }
    this.default = options.default;
    // A mistake in it must stop start-up even while no handler uses it.
    this.defaultFor({ id: '', label: '' });
  }

  /** Policies of one name share their budgets, whether the options or the factory made them. */
  compileNamed(name: unknown, policy: unknown): CompiledPolicy {
    return new CompiledPolicy(policy, this.compilerNamed(readName(name, "A policy's name")));
  }

  /** An argument of `@RateLimit`. */
  forHandler(policy: unknown, { id, label }: HandlerName): CompiledPolicy {
    const place = `@RateLimit on ${label}`;
    return this.compile(policy, { id: `handler ${id}`, place, label, defaultUnit: 'tokens' });
  }

  defaultFor({ id, label }: HandlerName): CompiledPolicy | undefined {
    if (this.default === undefined) return undefined;
    const place = `The default option${label && ` on ${label}`}`;
    return this.compile(this.default, {
      id: `handler ${id}`,
      place,
      label,
      defaultUnit: 'requests',
    });
  }

  unknownName(name: unknown, place: string): Error {
    const known = [...this.named.keys()].map(show).join(', ') || 'none';
    return new TypeError(
      `${place}: there is no policy ${show(name)}. The policies option has ${known}`,
    );
  }

  private compile(policy: unknown, scope: Omit<Scope, 'dryRun'>): CompiledPolicy {
    if (typeof policy !== 'string')
      return new CompiledPolicy(policy, new RuleCompiler({ ...scope, dryRun: this.dryRun }));
    const named = this.named.get(policy.trim());
    if (named) return named;
    throw this.unknownName(policy, scope.place);
  }
}
