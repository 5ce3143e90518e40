import {
  RateLimiterMemory,
  RateLimiterPostgres,
  RateLimiterQueue,
  RateLimiterRedis,
  RateLimiterRes,
  RateLimiterUnion,
} from 'rate-limiter-flexible';
import { OWN_NAME, postgresPool, redisClient } from './clients.js';
import type { Budget, LimiterSetup, Subject } from './subject.js';

type Options = { points: number; duration: number; keyPrefix: string };

async function onStore({ store, client }: LimiterSetup, options: Options) {
  if (store === 'redis') {
    const useRedisPackage = client === 'node-redis';
    const storeClient = await redisClient(client);
    return new RateLimiterRedis({ ...options, keyPrefix: OWN_NAME, storeClient, useRedisPackage });
  }
  if (store !== 'postgres') return new RateLimiterMemory(options);
  const storeClient = await postgresPool(client);
  return new Promise<RateLimiterPostgres>((resolve, reject) => {
    const limiter = new RateLimiterPostgres(
      { ...options, storeClient, tableName: OWN_NAME },
      (error) => (error ? reject(error) : resolve(limiter)),
    );
  });
}

const same = (outcome: unknown) => outcome;

export async function open(setup: LimiterSetup, { limit, windowMs }: Budget): Promise<Subject> {
  // Without a prefix it builds no string for each call, which is its fastest setting.
  const options = { points: limit, duration: windowMs / 1000, keyPrefix: '' };
  const limiter = await onStore(setup, options);
  const isAdmitted = (outcome: unknown) => {
    if (!(outcome instanceof RateLimiterRes)) throw outcome;
    return outcome.consumedPoints > 0 && outcome.consumedPoints <= limit;
  };

  switch (setup.work) {
    case 'four-limits': {
      // A union tells its members apart by their prefixes.
      const members = [1, 2, 3, 4].map(
        (times) =>
          new RateLimiterMemory({
            points: limit,
            duration: options.duration * times,
            keyPrefix: `w${times}`,
          }),
      );
      const union = new RateLimiterUnion(...members);
      return { call: (key) => union.consume(key), isAdmitted: ({ w4 }) => isAdmitted(w4) };
    }
    case 'reserve-settle':
      // The nearest that it has: the refund is not tied to its charge.
      return {
        async call(key) {
          await limiter.consume(key, 10);
          return limiter.reward(key, 6);
        },
        isAdmitted,
      };
    case 'max-wait': {
      const queue = new RateLimiterQueue(limiter);
      return { call: (key) => queue.removeTokens(1, key), isAdmitted: (left) => left < limit };
    }
    default:
      return setup.catches
        ? { call: (key) => limiter.consume(key).catch(same), isAdmitted }
        : { call: (key) => limiter.consume(key), isAdmitted };
  }
}
