import {
  type DynamicModule,
  type FactoryProvider,
  Module,
  type Provider,
  type Type,
} from '@nestjs/common';
import {
  ApplicationConfig,
  DiscoveryModule,
  DiscoveryService,
  HttpAdapterHost,
} from '@nestjs/core';
import { readFields } from '../core/loose-input.js';
import { LimiterFactory } from '../limiter/limiter.factory.js';
import { LimiterService } from '../limiter/limiter.service.js';
import { Explorer } from './discovery/explorer.js';
import { EarlyGuard, RateLimitGuard } from './guards.js';
import { bindBeforeTheApp } from './internals/framework.js';
import {
  RATE_LIMIT_OPTIONS,
  type RateLimitAsyncOptions,
  type RateLimitOptions,
  type RateLimitOptionsFactory,
} from './options.js';
import { RateLimitFilter } from './rate-limit.filter.js';
import { Runtime } from './runtime.js';

const PROVIDERS: Provider[] = [
  provide(Runtime, [RATE_LIMIT_OPTIONS, HttpAdapterHost]),
  provide(Explorer, [DiscoveryService, Runtime], (discovery, runtime) =>
    new Explorer(discovery, runtime).prepared(),
  ),
  provide(EarlyGuard, [Explorer, ApplicationConfig, HttpAdapterHost], (explorer, config, host) => {
    const guard = new EarlyGuard((explorer as Explorer).registry);
    bindBeforeTheApp(config, guard, new RateLimitFilter(host));
    return guard;
  }),
  provide(LimiterService, [Runtime]),
  provide(LimiterFactory, [Runtime]),
  RateLimitGuard,
];

function provide(
  type: Type,
  inject: FactoryProvider['inject'],
  useFactory: FactoryProvider['useFactory'] = (...parts) => new type(...parts),
): Provider {
  return { provide: type, inject, useFactory };
}

let registrations = 0;

/**
 * Import it once, in the root module. It is global, binds the guard by itself, and provides
 * `LimiterService` and `LimiterFactory`. Bad configuration stops start-up.
 */
@Module({})
export class RateLimitModule {
  /**
   * Takes the options as they are. With none, only decorated handlers are limited, in memory.
   *
   * @example
   * RateLimitModule.forRoot({ always: { limit: 1000, window: '1m' } })
   */
  static forRoot(options: RateLimitOptions = {}): DynamicModule {
    return RateLimitModule.forRootAsync({ useFactory: () => options });
  }

  /** Takes the options from a factory, or from a class with `createRateLimitOptions()`. */
  static forRootAsync(source: RateLimitAsyncOptions): DynamicModule {
    const optionProviders = providersOf(source);
    // Nest 10 merges dynamic modules that look alike, which would hide a second forRoot().
    const registration = { provide: 'RateLimitRegistration', useValue: registrations++ };
    return {
      module: RateLimitModule,
      global: true,
      imports: [DiscoveryModule, ...(source.imports ?? [])],
      providers: [...optionProviders, ...PROVIDERS, registration],
      exports: [RATE_LIMIT_OPTIONS, LimiterService, LimiterFactory, RateLimitGuard, EarlyGuard],
    };
  }
}

function providersOf(source: RateLimitAsyncOptions): Provider[] {
  const subject = 'The argument of RateLimitModule.forRootAsync';
  readFields(source, ['imports', 'inject', 'useFactory', 'useClass', 'useExisting'], subject);
  const { inject, useFactory, useClass, useExisting } = source;
  const factoryClass = useClass ?? useExisting;
  if ([useFactory, useClass, useExisting].filter(Boolean).length !== 1) {
    throw new TypeError(`${subject} needs exactly one of useFactory, useClass and useExisting`);
  }
  if (useFactory) return [{ provide: RATE_LIMIT_OPTIONS, inject, useFactory }];
  const options: Provider = {
    provide: RATE_LIMIT_OPTIONS,
    inject: factoryClass && [factoryClass],
    useFactory: (factory: RateLimitOptionsFactory) => factory.createRateLimitOptions(),
  };
  return useClass ? [useClass, options] : [options];
}
