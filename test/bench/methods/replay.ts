import { ok } from 'node:assert/strict';
import { allowedRequests } from 'nestjs-token-limiter/core';
import type { Round } from '../harness/row.js';

/** The time of one call of `allowedRequests`, on a client that asks for twice its budget. */
export function start({ count }: { count: number }): Round {
  const requests = Array.from(
    { length: count },
    (_, id) => [id, id / 100, 1 + ((id * 37) % 199)] as const,
  );
  return async () => {
    gc!();
    const began = performance.now();
    const admitted = allowedRequests(requests, 60, 300_000);
    const value = performance.now() - began;
    ok(admitted.length > count * 0.4 && admitted.length < count * 0.8, 'It admitted a wrong share');
    return { value };
  };
}
