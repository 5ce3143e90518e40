export * from './core/index.js';

export { MemoryStore, type MemoryStoreOptions } from './stores/memory-store.js';
export type { DecideWrites, RecordBackend, RecordWrite } from './stores/records/backend.js';
export { CustomStore } from './stores/records/databases/custom-store.js';
export {
  type MongoDb,
  MongoStore,
  type MongoStoreOptions,
} from './stores/records/databases/mongo-store.js';
export {
  type MySqlPool,
  MySqlStore,
  type MySqlStoreOptions,
} from './stores/records/databases/mysql-store.js';
export {
  type PostgresPool,
  PostgresStore,
  type PostgresStoreOptions,
} from './stores/records/databases/postgres-store.js';
export {
  type SqliteConnection,
  SqliteStore,
  type SqliteStoreOptions,
} from './stores/records/databases/sqlite-store.js';
export {
  type RedisClient,
  RedisStore,
  type RedisStoreOptions,
} from './stores/redis/redis-store.js';
export type { RateLimitStore, StoreHealth } from './stores/store.js';

export type { Cost } from './policy/cost.js';
export type {
  Amount,
  ConcurrencyLimit,
  Duration,
  Key,
  Limit,
  LimitKey,
  Policy,
  QuotaLimit,
  QuotaPeriod,
  WindowLimit,
} from './policy/limit.js';
export type { RateLimitRequest } from './policy/request.js';

export type {
  Caller,
  ConsumeOptions,
  PeekOptions,
  RecordUsageOptions,
  RefundOptions,
  ReserveOptions,
  SelectOptions,
  SettleOptions,
} from './limiter/call-options.js';
export type { Decision, LimitStatus, LimitUsage } from './limiter/decision.js';
export { LimiterFactory, type PolicyLimiter } from './limiter/limiter.factory.js';
export { LimiterService, type PolicyNames } from './limiter/limiter.service.js';
export { type RateLimitErrorBody, RateLimitException } from './limiter/rate-limit.exception.js';
export { Reservation } from './limiter/charge/reservation.js';
export type {
  AlertEvent,
  ChargeEvent,
  CorrectionLostEvent,
  RateLimitEvent,
  RefusedEvent,
  StoreDownEvent,
  StoreUpEvent,
} from './limiter/telemetry/events.js';

export type { HeaderFunction } from './transports/headers/header-function.js';
export type { HeaderStyle } from './transports/headers/styles.js';

export * from './nest/decorators.js';
export * from './nest/options.js';
export { RateLimitFilter } from './nest/rate-limit.filter.js';
export { RateLimitGuard } from './nest/guards.js';
export { RateLimitModule } from './nest/rate-limit.module.js';
