import type { Limit } from 'nestjs-token-limiter';
import { isPeriod, type Scenario } from './generate.js';

/** What a customer can change in the course of a scenario. */
export interface Plan {
  /** Of each limit on tokens. */
  share: number;
  timeZone: string;
  anchor: Date | undefined;
}

/** A scenario's limits as an app writes them. Unused fields are left out, for older releases. */
export function policyOf({ limits, slots, features }: Scenario, plan: Plan): Limit[] {
  const { share, timeZone, anchor } = plan;
  const policy = limits.map(({ kind, size, burst, ...flags }, index): Limit => {
    const amount = size.unit === 'tokens' ? Math.ceil(size.limit * share) : size.limit;
    const common = {
      name: `limit-${index}`,
      key: flags.isGlobal ? 'global' : 'user',
      unit: size.unit,
      limit: flags.isEndless ? Infinity : amount,
      dryRun: flags.dryRun ?? false,
      ...(flags.blocks && { blockFor: `${Math.ceil(size.windowMs / 10)}ms` as const }),
    } as const;
    if (kind === 'lifetime') return { ...common, period: kind };
    if (isPeriod(kind)) {
      const alertAt = features.includes('alerts') ? [0.3, 0.7] : undefined;
      return { ...common, period: { every: kind, timeZone, anchor }, alertAt };
    }
    const hasBurst = burst !== undefined && kind === 'token-bucket' && !flags.isEndless;
    return { ...common, window: `${size.windowMs}ms`, algorithm: kind, ...(hasBurst && { burst }) };
  });
  // A longer hold is a lease, whose renewals follow timers and not the scenario's clock.
  const maxHold = `${Math.min(limits[0].size.windowMs, 30_000)}ms` as const;
  return slots ? [...policy, { key: 'user', concurrency: slots, maxHold }] : policy;
}
