import { TokenBucket } from 'limiter';
import type { Budget, LimiterSetup, Subject } from './subject.js';

export function open(_: LimiterSetup, { limit, windowMs }: Budget): Subject {
  const buckets = new Map<string, TokenBucket>();
  return {
    allow(key) {
      let bucket = buckets.get(key);
      if (!bucket) {
        bucket = new TokenBucket({
          bucketSize: limit,
          tokensPerInterval: limit,
          interval: windowMs,
        });
        // It would start empty.
        bucket.content = limit;
        buckets.set(key, bucket);
      }
      return bucket.tryRemoveTokens(1);
    },
  };
}
