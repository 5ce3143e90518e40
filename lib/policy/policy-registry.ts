import { invalid, show } from '../core/bounds.js';
import { isRecord, readName } from '../core/loose-input.js';
import { memoize } from '../core/memoize.js';
import { CompiledPolicy } from './compiled-policy.js';
import type { Scope } from './rule.js';
import { RuleCompiler } from './rule-compiler.js';

/** A handler, as far as its inline limits need to know it. */
export interface HandlerName {
  /** The same in every process. */
  id: string;
  /** `Class.method`. */
  label: string;
}

/** What the module's options say of every limit. */
interface PolicyDefaults extends Pick<Scope, 'dryRun' | 'onStoreError'> {
  /** Whether the app has chosen where its counts are kept, or counts nothing. */
  hasStore: boolean;
}

type OwnScope = Omit<Scope, 'dryRun' | 'onStoreError' | 'quotaObstacle'>;

const NEEDS_NAME =
  'a quota must be in a named policy or in always, since an inline limit starts afresh when its ' +
  "handler is renamed. Move it to the module's policies, and give its name here";

const NEEDS_STORE =
  'a quota needs the store option, or each restart would hand it out again. Give a RedisStore, ' +
  'PostgresStore, MySqlStore or MongoStore, a SqliteStore, which needs no server, or ' +
  'new MemoryStore() in tests';

/** The app's policies. It compiles each where it was written, and looks up those with a name. */
export class PolicyRegistry {
  readonly named = new Map<string, CompiledPolicy>();
  readonly always: CompiledPolicy | undefined;
  private readonly default: unknown;
  private readonly compilerNamed = memoize((label) => {
    const scope = { id: `policy ${label}`, place: `The policy ${show(label)}`, label };
    return this.compilerFor({ ...scope, namePrefix: label, defaultUnit: 'tokens' });
  });

  constructor(
    options: Record<string, unknown>,
    private readonly defaults: PolicyDefaults,
  ) {
    const { policies = {}, always } = options;
    if (!isRecord(policies)) throw invalid('The policies option', 'an object by name', policies);
    for (const [name, policy] of Object.entries(policies)) {
      this.named.set(name, this.compileNamed(name, policy));
    }
    if (always !== undefined) this.always = this.forOption('always', always);
    this.default = options.default;
    // A mistake in it must stop start-up even while no handler uses it.
    this.defaultFor({ id: '', label: '' });
  }

  get hasDefaults(): boolean {
    return this.always !== undefined || this.default !== undefined;
  }

  /** Whether a quota is known to be enforced, without a request to ask a function about. */
  get hasQuota(): boolean {
    const rules = [...this.named.values(), this.always].flatMap((policy) => policy?.rules ?? []);
    return rules.some(({ period, dryRun }) => period && !dryRun);
  }

  /** Policies of one name share their budgets, whether the options or the factory made them. */
  compileNamed(name: unknown, policy: unknown): CompiledPolicy {
    return new CompiledPolicy(policy, this.compilerNamed(readName(name, "A policy's name")));
  }

  /** An option of the module that is one budget for the whole app. */
  forOption(option: string, policy: unknown): CompiledPolicy {
    const scope = { id: option, place: `The ${option} option`, label: option, namePrefix: option };
    return this.compile(policy, { ...scope, defaultUnit: 'requests' });
  }

  /** An argument of `@RateLimit`. */
  forHandler(policy: unknown, { id, label }: HandlerName): CompiledPolicy {
    const place = `@RateLimit on ${label}`;
    return this.compile(policy, { id: `handler ${id}`, place, label, defaultUnit: 'tokens' });
  }

  defaultFor({ id, label }: HandlerName): CompiledPolicy | undefined {
    if (this.default === undefined) return undefined;
    const scope = { id: `handler ${id}`, place: `The default option${label && ` on ${label}`}` };
    return this.compile(this.default, { ...scope, label, defaultUnit: 'requests' });
  }

  /** Throws if there is none. */
  find(name: unknown, place: string): CompiledPolicy {
    const policy = this.named.get(name as string);
    if (policy) return policy;
    const known = [...this.named.keys()].map(show).join(', ') || 'none';
    throw new TypeError(
      `${place}: there is no policy ${show(name)}. The policies option has ${known}`,
    );
  }

  private compile(policy: unknown, scope: OwnScope): CompiledPolicy {
    if (typeof policy === 'string') return this.find(policy.trim(), scope.place);
    return new CompiledPolicy(policy, this.compilerFor(scope));
  }

  private compilerFor(scope: OwnScope): RuleCompiler {
    const { dryRun, onStoreError, hasStore } = this.defaults;
    // Only a scope that has a name of its own outlasts the renaming of a handler.
    const quotaObstacle = !scope.namePrefix ? NEEDS_NAME : hasStore ? undefined : NEEDS_STORE;
    return new RuleCompiler({ ...scope, dryRun, onStoreError, quotaObstacle });
  }
}
