import { logFault } from '../../limiter/log.js';
import type { Fault } from '../../policy/resolution.js';
import type { Plan } from '../discovery/plan.js';

const logged = new WeakSet<Plan>();

/**
 * Fails a request that a key, a cost or a limit cannot be worked out for. A dry run must turn
 * nobody away, so its fault is only logged, and once for each handler, since callers can cause it.
 */
export function raise({ error, isDryRun }: Fault, plan: Plan): void {
  if (!isDryRun) throw error;
  if (logged.has(plan)) return;
  logged.add(plan);
  logFault(`A dry run on ${plan.handler.label}`, error);
}
