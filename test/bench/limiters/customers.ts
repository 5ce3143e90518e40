import type { Policy } from 'nestjs-token-limiter';
import { isAdmitted, startModule } from './start-service.js';
import type { Budget, LimiterSetup, Subject } from './subject.js';

const ZONES = Intl.supportedValuesOf('timeZone');

/** An odd number of minutes, so that anchors fall on every day of the month and at every hour. */
const ANCHORS_APART_MS = 97 * 60_000;

interface Customer {
  id: string;
  allowance: number;
  subscribedAt: Date;
  timeZone: string;
}

/** Each key is a customer with an amount, an anchor and a zone. Only a quota reads the last two. */
export async function open({ work, store }: LimiterSetup, { limit }: Budget): Promise<Subject> {
  const shared = { key: 'user', onStoreError: 'deny' } as const;
  const allowanceOf = ({ user }: { user: Customer }): number => user.allowance;
  const plan: Policy =
    work === 'quota'
      ? {
          ...shared,
          limit: allowanceOf,
          period: ({ user }) => ({
            every: 'month',
            anchor: user.subscribedAt,
            timeZone: user.timeZone,
          }),
        }
      : { ...shared, limit: allowanceOf, algorithm: 'fixed-window', window: '30d' };
  const { service } = await startModule(store ?? 'memory', { policies: { plan } });

  const customers = new Map<string, Customer>();
  const signUp = (id: string): Customer => {
    const { size } = customers;
    const subscribedAt = new Date(Date.UTC(2022, 0) + size * ANCHORS_APART_MS);
    const customer = { id, allowance: limit, subscribedAt, timeZone: ZONES[size % ZONES.length] };
    customers.set(id, customer);
    return customer;
  };
  return {
    call: (id) => service.tryConsume('plan', { user: customers.get(id) ?? signUp(id) }),
    isAdmitted,
  };
}
