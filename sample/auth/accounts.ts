import { hash, timingSafeEqual } from 'node:crypto';
import { type Plan, PLANS } from '../plans.js';

export interface Account {
  /** Limits with `key: 'user'` are counted by this. */
  id: string;
  plan: Plan;
  password: string;
  apiKey: string;
}

export const DEMO_ACCOUNTS = readAccounts(
  'free:free:free-password:sk-demo-free, pro:pro:pro-password:sk-demo-pro',
);

/** Reads `id:plan:password:apiKey`, with commas between accounts. */
export function readAccounts(text: string): Account[] {
  return text.split(',').map((entry, index) => {
    const fields = entry.split(':').map((field) => field.trim());
    const [id, plan, password, apiKey] = fields;
    if (fields.length !== 4 || fields.includes('') || !Object.hasOwn(PLANS, plan)) {
      const plans = Object.keys(PLANS).join(' or ');
      throw new Error(
        `Entry ${index + 1} of ACCOUNTS must be id:plan:password:apiKey, where plan is ${plans}`,
      );
    }
    return { id, plan: plan as Plan, password, apiKey };
  });
}

/** Stands in for your database of users, which would hold only hashes of their secrets. */
export class Accounts {
  constructor(private readonly all: Account[]) {}

  withApiKey(apiKey: string): Account | undefined {
    return this.all.find((account) => isSameSecret(account.apiKey, apiKey));
  }

  withPassword(id: string, password: string): Account | undefined {
    return this.all.find(
      (account) => account.id === id && isSameSecret(account.password, password),
    );
  }
}

function isSameSecret(known: string, given: string): boolean {
  return timingSafeEqual(hash('sha256', known, 'buffer'), hash('sha256', given, 'buffer'));
}
