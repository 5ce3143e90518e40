import { spawnSync } from 'node:child_process';
import { git } from '../support/released-package.mjs';
import type { Stage } from '../support/workload/stage.js';
import type { ServerKind } from './support/backends.js';

export interface Release {
  version: string;
  commit: string;
  servers: ServerKind[];
  /** The pages of its manual that say which privileges a store needs. */
  pages: { redis: string; databases: string };
  /** What those pages add, in prose, for a client of a Cluster. */
  clusterCommands: string[];
  /** With them came `usage`, `recordUsage` and `refund`. */
  hasQuotas: boolean;
  /** The part of a decision that must be as this release has it, if not all. */
  view?: Stage['view'];
}

/** Oldest first. This code must be able to run beside each. */
export const RELEASES: Release[] = [
  {
    version: '0.1.0',
    commit: '2482bb2',
    servers: ['Redis', 'Cluster', 'PostgreSQL'],
    pages: { redis: 'docs/stores.md', databases: 'docs/stores.md' },
    clusterCommands: ['+cluster|slots', '+cluster|info'],
    hasQuotas: false,
    // Which limit speaks for a decision has changed since, so only their own figures count.
    view: ({ allowed, code, retryAfterMs, degraded, limits }) => {
      const fields = [
        'name',
        'unit',
        'windowMs',
        'allowed',
        'limit',
        'remaining',
        'resetMs',
      ] as const;
      const statuses = limits.map((limit) => fields.map((field) => limit[field]));
      return { allowed, code, retryAfterMs, degraded, statuses };
    },
  },
  {
    version: '0.2.0',
    commit: 'e330568',
    servers: ['Redis', 'Cluster', 'PostgreSQL', 'SQLite', 'MariaDB', 'MySQL', 'MongoDB'],
    pages: { redis: 'docs/redis.md', databases: 'docs/databases.md' },
    clusterCommands: ['+cluster|slots', '+cluster|info', '+asking'],
    hasQuotas: true,
  },
];

/** False in a shallow clone, and in a copy without its history. */
export const hasReleases = RELEASES.every(
  ({ commit }) => spawnSync('git', ['cat-file', '-e', commit]).status === 0,
);

export function manualOf({ commit, pages }: Release, topic: keyof Release['pages']) {
  return git('show', `${commit}:${pages[topic]}`).toString();
}
