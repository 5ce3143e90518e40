import type { FactoryProvider, ModuleMetadata, Type } from '@nestjs/common';
import type { MetricsMeter } from '../limiter/telemetry/metrics.js';
import type { Duration, Flag, Numeric, Policy } from '../policy/limit.js';
import type { FromRequest, RateLimitRequest } from '../policy/request.js';
import type { RateLimitStore } from '../stores/store.js';
import type { HeaderFunction } from '../transports/headers/header-function.js';
import type { HeaderStyle } from '../transports/headers/styles.js';

/** The token of the module's options. A test can override it, as with `{ enabled: false }`. */
export const RATE_LIMIT_OPTIONS: unique symbol = Symbol('RATE_LIMIT_OPTIONS');

/** Options of `RateLimitModule`. All are optional. */
export interface RateLimitOptions {
  /**
   * A policy, or a policy's name, for each HTTP route and root GraphQL resolver that has no
   * `@RateLimit`. An inline one is counted per handler.
   */
  default?: Policy | string;
  /** Like `default`, but one budget for the whole app, on top of any `@RateLimit`. */
  always?: Policy | string;
  /**
   * A policy, or a policy's name, that is one budget for every HTTP request but CORS preflights. It
   * comes before middleware, static files and body parsing, so it takes no `'user'`, `count` or
   * concurrency, and `@SkipRateLimit` does not reach it.
   */
  beforeRouting?: Policy | string;
  /** Named policies. One applies only where it is named, and all who name it share its budget. */
  policies?: Readonly<Record<string, Policy>>;
  /** Where counts are kept, such as a `RedisStore`. Defaults to this process's memory. */
  store?: RateLimitStore;
  /**
   * While a shared store is down: count in each process's memory (`'local'`, the default), admit
   * everything (`'allow'`), or answer 503 (`'deny'`). A limit may set its own.
   */
  onStoreError?: 'local' | 'allow' | 'deny';
  /** How long a store may stay silent before it counts as down. Defaults to `'500ms'`. */
  storeTimeout?: Duration;
  /** Lifts every limit for the requests that it gives true for. */
  skip?: FromRequest<unknown>;
  /** Finds the user on the platform's request or socket. By default it is `raw.user`. */
  user?: (raw: RateLimitRequest['raw']) => unknown;
  /**
   * How many proxies stand in front of the app, or their addresses and ranges. It applies on every
   * transport. Defaults to the HTTP platform's setting.
   */
  trustProxy?: Numeric | readonly string[] | boolean;
  /**
   * The header in which a trusted proxy names the caller, such as `'cf-connecting-ip'`, `'x-real-ip'`
   * or `'forwarded'`, in the place of `X-Forwarded-For`. It needs `trustProxy`.
   */
  addressHeader?: string;
  /** IPv6 callers are grouped by a prefix of this many bits. Defaults to 56. */
  ipv6Prefix?: Numeric;
  /**
   * Which headers tell clients how their limits stand: a style, a function that returns the app's
   * own, or a list of either. Defaults to `'standard'`.
   */
  headers?: HeaderStyle | HeaderFunction | readonly (HeaderStyle | HeaderFunction)[] | false;
  /** Decides and reports, but refuses nobody. */
  dryRun?: Flag;
  /** `false` admits everything, for tests. */
  enabled?: Flag;
  /** Gives the time in milliseconds, for tests. Every store then uses it instead of its own. */
  clock?: () => number;
  /** An OpenTelemetry `Meter`, to record decisions, tokens and the store's health. */
  meter?: MetricsMeter;
}

/** What `useClass` and `useExisting` of `RateLimitModule.forRootAsync` provide. */
export interface RateLimitOptionsFactory {
  /** Called once, at start-up. */
  createRateLimitOptions(): RateLimitOptions | Promise<RateLimitOptions>;
}

/** Options of `RateLimitModule.forRootAsync`. Give one of the three `use` fields. */
export interface RateLimitAsyncOptions {
  /** The modules that provide what `inject` or `useExisting` names. */
  imports?: ModuleMetadata['imports'];
  /** The providers to pass to `useFactory`. */
  inject?: FactoryProvider['inject'];
  /** Gives the options. It may be async. */
  useFactory?: FactoryProvider<RateLimitOptions>['useFactory'];
  /** A class for this module to make, and ask for the options. */
  useClass?: Type<RateLimitOptionsFactory>;
  /** A provider that already exists, to ask for the options. */
  useExisting?: Type<RateLimitOptionsFactory>;
}
