import cluster from 'node:cluster';
import type {
  BeforeApplicationShutdown,
  OnApplicationShutdown,
  OnModuleInit,
} from '@nestjs/common';
import type { HttpAdapterHost } from '@nestjs/core';
import { optionalReader, readFlag, readFunction, readWhole } from '../core/loose-input.js';
import { Engine } from '../limiter/engine.js';
import { logger, LogThrottle } from '../log.js';
import { Metrics } from '../limiter/telemetry/metrics.js';
import { Reporter } from '../limiter/telemetry/reporter.js';
import type { LimiterContext } from '../limiter/terms.js';
import { PolicyRegistry } from '../policy/policy-registry.js';
import { readOutagePolicy } from '../policy/read-limit.js';
import type { FromRequest } from '../policy/request.js';
import { Exemption } from '../policy/resolution.js';
import { MemoryStore } from '../stores/memory-store.js';
import { readAddressHeader } from '../transports/address/address-header.js';
import { AddressKeys } from '../transports/address/address-key.js';
import { AddressReader } from '../transports/address/address-reader.js';
import { platformTrust, readProxyTrust } from '../transports/address/proxy-trust.js';
import { LimitHeaders } from '../transports/headers/limit-headers.js';
import { RequestReader } from '../transports/request-reader.js';
import { BeforeRouting } from './before-routing.js';
import { afterServerCloses } from './internals/framework.js';
import { readClock, readMeter, readModuleOptions, readStore, readTimeout } from './settings.js';

/** The parts that one app's guard, service and factory share, put together from its options. */
export class Runtime
  implements LimiterContext, OnModuleInit, BeforeApplicationShutdown, OnApplicationShutdown
{
  readonly engine: Engine;
  readonly reader: RequestReader;
  readonly policies: PolicyRegistry;
  readonly headers: LimitHeaders;
  readonly enabled: boolean;
  readonly dryRun: boolean;
  readonly exemption: Exemption | undefined;
  readonly beforeRouting: BeforeRouting | undefined;

  /** @param options The module's. It throws if they are bad. */
  constructor(
    options: unknown,
    readonly host: HttpAdapterHost,
  ) {
    const fields = readModuleOptions(options);
    const optional = optionalReader(fields, 'RateLimitModule');
    const chosen = optional('store', undefined, readStore);
    const enabled = (this.enabled = optional('enabled', true, readFlag));
    const dryRun = (this.dryRun = optional('dryRun', false, readFlag));
    const onStoreError = optional('onStoreError', 'local', readOutagePolicy);
    const hasStore = chosen !== undefined || !enabled;
    this.policies = new PolicyRegistry(fields, { dryRun, onStoreError, hasStore });
    const skip = optional('skip', undefined, readFunction<FromRequest<unknown>>);
    this.exemption = skip && new Exemption(skip, dryRun);

    const addresses = new AddressReader(
      new AddressKeys(optional('ipv6Prefix', 56, (value, at) => readWhole(value, 1, 128, at))),
      optional('trustProxy', undefined, readProxyTrust),
      optional('addressHeader', undefined, readAddressHeader),
      platformTrust(() => host.httpAdapter?.getInstance()),
    );
    this.reader = new RequestReader(addresses, optional('user', undefined, readFunction));
    this.headers = new LimitHeaders(fields.headers, (...fault) => observer.fault(...fault));

    const store = chosen ?? new MemoryStore();
    const clock = optional('clock', undefined, readClock);
    const timeoutMs = optional('storeTimeout', 500, readTimeout);
    const meter = optional('meter', undefined, readMeter);
    const metrics = meter && new Metrics(meter, store.kind);
    const observer = new Reporter(onStoreError, metrics, new LogThrottle(clock), clock);
    this.engine = new Engine(store.open({ clock, timeoutMs, observer }), observer, timeoutMs);
    const gate = optional('beforeRouting', undefined, (policy) =>
      this.policies.forOption('beforeRouting', policy),
    );
    this.beforeRouting = gate && new BeforeRouting(gate, this);
    if (!hasStore) warnOfWorkers();
  }

  async onModuleInit(): Promise<void> {
    if (!this.enabled) return;
    const { store } = this.engine;
    await store.start?.();
    // A quota that a function gives fails its first use instead.
    if (store.quotaObstacle && this.policies.hasQuota) throw new Error(store.quotaObstacle);
  }

  /**
   * The server does not close until its requests have ended, those that wait their turn too. Their
   * settles have to be sent before any `onApplicationShutdown`, where the app may end its client.
   */
  async beforeApplicationShutdown(): Promise<void> {
    const { engine } = this;
    const { httpAdapter } = this.host;
    engine.waitingRoom.close();
    if (httpAdapter) afterServerCloses(httpAdapter, () => engine.drain());
    else await engine.drain();
  }

  onApplicationShutdown(): Promise<void> {
    return this.engine.close();
  }
}

/** PM2 numbers the instances of an app, also where it forks them without `node:cluster`. */
function warnOfWorkers(): void {
  if (!cluster.isWorker && process.env.NODE_APP_INSTANCE === undefined) return;
  logger.warn(
    'This process is a cluster or PM2 worker, and each worker admits the whole of every limit. ' +
      'Give RateLimitModule a shared store: a RedisStore, a PostgresStore, or a SqliteStore, which ' +
      'needs no server. To count in each worker, give it new MemoryStore().',
  );
}
