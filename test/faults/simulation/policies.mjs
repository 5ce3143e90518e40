/** Nobody runs out, and no period ends. On a Cluster the two quotas mostly lie on different nodes. */
export const POLICIES = {
  balance: { key: 'user', limit: 1e9, period: 'lifetime' },
  total: { key: 'global', limit: 1e14, period: 'lifetime' },
  rate: { key: 'user', limit: 1e9, window: '1m' },
};
