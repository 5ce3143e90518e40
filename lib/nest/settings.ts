import { checkTime, invalid } from '../core/bounds.js';
import type { Clock } from '../core/clock.js';
import { readDuration, readFields, readFunction } from '../core/loose-input.js';
import type { MetricsMeter } from '../limiter/telemetry/metrics.js';
import { RateLimitStore } from '../stores/store.js';
import type { RateLimitOptions } from './options.js';

const FIELDS: (keyof RateLimitOptions)[] = [
  'default',
  'always',
  'beforeRouting',
  'policies',
  'store',
  'onStoreError',
  'storeTimeout',
  'skip',
  'user',
  'trustProxy',
  'addressHeader',
  'ipv6Prefix',
  'headers',
  'dryRun',
  'enabled',
  'clock',
  'meter',
];

const WRITE_DEFAULT = "A limit goes in default or always: { default: { limit: 10, window: '1m' } }";
const ADVICE = new Map([
  ['limit', WRITE_DEFAULT],
  ['window', WRITE_DEFAULT],
  ['ttl', WRITE_DEFAULT],
  ['throttlers', WRITE_DEFAULT],
  ['getTracker', 'Write key, in each limit'],
  ['blockDuration', 'Write blockFor, in each limit'],
  ['storage', 'Write store'],
  ['skipIf', 'Write skip'],
]);

const LONGEST_TIMEOUT_MS = 3_600_000;

/** Checks the module's options as a whole. Each is then read by the part that it is for. */
export function readModuleOptions(options: unknown): Record<string, unknown> {
  if (Array.isArray(options)) {
    throw new TypeError(`The options of RateLimitModule are a list. ${WRITE_DEFAULT}`);
  }
  const fields = readFields(options, FIELDS, 'The options of RateLimitModule', ADVICE);
  if (fields.addressHeader === undefined || fields.trustProxy !== undefined) return fields;
  throw new TypeError(
    'RateLimitModule: addressHeader needs trustProxy, since any client can send that header. ' +
      "Give the number of your proxies, such as 1, or their addresses, such as '10.0.0.0/8'",
  );
}

export function readStore(value: unknown, subject: string): RateLimitStore {
  if (value instanceof RateLimitStore) return value;
  // Only the kind of value is shown, since a client or a URL holds a password.
  const kind = typeof value === 'object' ? value?.constructor?.name : typeof value;
  throw invalid(
    subject,
    'a new MemoryStore(), RedisStore(client), PostgresStore(pool) or another store of this package',
    kind,
  );
}

export function readTimeout(value: unknown, subject: string): number {
  const timeoutMs = readDuration(value, subject, 10);
  if (timeoutMs > LONGEST_TIMEOUT_MS) throw invalid(subject, "'1h' at most", value);
  return timeoutMs;
}

export function readClock(value: unknown, subject: string): Clock {
  const read = readFunction<() => unknown>(value, subject);
  const result = `${subject}'s result`;
  return () => checkTime(read(), result);
}

export function readMeter(value: unknown, subject: string): MetricsMeter {
  const meter = value as MetricsMeter | null;
  if (typeof meter?.createCounter === 'function') return meter;
  throw invalid(subject, "an OpenTelemetry Meter, as from metrics.getMeter('app')", value);
}
