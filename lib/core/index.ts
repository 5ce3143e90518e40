export type { Algorithm } from './algorithms/algorithm.js';
export { allowedRequests } from './allowed-requests.js';
export { createLimiter, type Limiter, type LimiterResult } from './create-limiter.js';
