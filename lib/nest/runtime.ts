import cluster from 'node:cluster';
import type {
  BeforeApplicationShutdown,
  OnApplicationShutdown,
  OnModuleInit,
} from '@nestjs/common';
import type { HttpAdapterHost } from '@nestjs/core';
import { Engine } from '../limiter/engine.js';
import { logger, LogThrottle } from '../limiter/telemetry/log.js';
import { Metrics } from '../limiter/telemetry/metrics.js';
import { Reporter } from '../limiter/telemetry/reporter.js';
import type { LimiterContext } from '../limiter/terms.js';
import type { PolicyRegistry } from '../policy/policy-registry.js';
import { Exemption } from '../policy/resolution.js';
import { MemoryStore } from '../stores/memory-store.js';
import { AddressKeys } from '../transports/address/address-key.js';
import { AddressReader } from '../transports/address/address-reader.js';
import { platformTrust } from '../transports/address/proxy-trust.js';
import { LimitHeaders } from '../transports/headers/limit-headers.js';
import { RequestReader } from '../transports/request-reader.js';
import { BeforeRouting } from './before-routing.js';
import { afterServerCloses } from './internals/framework.js';
import type { Settings } from './settings.js';

/** The parts that one app's guard, service and factory share, put together from its settings. */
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
  /** Whether counts are kept outside the process, where they can be out of reach. */
  readonly hasSharedStore: boolean;

  constructor(
    settings: Settings,
    private readonly host: HttpAdapterHost,
  ) {
    const { store = new MemoryStore(), meter, clock, timeoutMs, policies } = settings;
    const { onStoreError, dryRun } = policies.defaults;
    const observer = new Reporter(
      onStoreError,
      meter && new Metrics(meter, store.kind),
      new LogThrottle(clock),
    );
    this.engine = new Engine(store.open({ clock, timeoutMs, observer }), observer, timeoutMs);

    const keys = new AddressKeys(settings.ipv6Prefix);
    const addresses = new AddressReader(
      keys,
      settings.trust,
      settings.addressHeader,
      platformTrust(() => host.httpAdapter?.getInstance()),
    );
    this.reader = new RequestReader(addresses, settings.findUser);
    this.policies = policies;
    this.headers = new LimitHeaders(settings.headers, (where, error) =>
      observer.fault(where, error),
    );
    this.enabled = settings.enabled;
    this.dryRun = dryRun;
    this.exemption = settings.skip && new Exemption(settings.skip, dryRun);
    this.hasSharedStore = !(store instanceof MemoryStore);
    this.beforeRouting =
      settings.beforeRouting &&
      new BeforeRouting(settings.beforeRouting, this, addresses, this.headers);
    if (!settings.store && settings.enabled) warnOfWorkers();
  }

  async onModuleInit(): Promise<void> {
    if (this.enabled) await this.engine.store.start();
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
