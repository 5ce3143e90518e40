import { relative } from 'node:path';
import { fileURLToPath } from 'node:url';
import { defineConfig } from 'vitest/config';
import { BaseSequencer, type TestSpecification } from 'vitest/node';
import { keptThread } from './support/kept-thread.js';

const local = (path: string): string => fileURLToPath(new URL(`../${path}`, import.meta.url));

/** They need no socket. */
const TESTS = [
  'test/limiter/{charge,ledger}',
  'test/llm/track',
  'test/quotas/{holds,work-ids}',
  'test/outages/',
  'test/money/',
];

/** The model takes as long as all the examples together. */
const SLOW = 'test/money/';

const failedAt = new Map<string, number>();

/** A run ends at its first failure, and a file that has killed a mutant is likely to kill the next. */
class LatestKillerFirst extends BaseSequencer {
  override async sort(files: TestSpecification[]) {
    for (const { moduleId } of files) {
      const result = this.ctx.cache.getFileTestResults(`:${relative(local(''), moduleId)}`);
      if (result?.failed) failedAt.set(moduleId, Date.now());
    }
    const rankOf = ({ moduleId }: TestSpecification) =>
      moduleId.startsWith(local(SLOW)) ? -1 : (failedAt.get(moduleId) ?? 0);
    return files.toSorted((a, b) => rankOf(b) - rankOf(a));
  }
}

export default defineConfig({
  root: local(''),
  plugins: [
    {
      name: 'keep the thread',
      // Stryker overrides the `pool` option.
      configureVitest({ project }) {
        if (process.env.STRYKER_MUTATOR_WORKER === undefined) return;
        Object.assign(project.config, { pool: keptThread.name, poolRunner: keptThread });
      },
    },
  ],
  resolve: {
    alias: [
      { find: /^nestjs-token-limiter$/, replacement: local('lib/index.ts') },
      { find: /^nestjs-token-limiter\/(core|llm|testing)$/, replacement: local('lib/$1/index.ts') },
    ],
  },
  test: {
    include: TESTS.map((start) => `${start}*.test.ts`),
    setupFiles: ['reflect-metadata', 'test/support/leftover-timers.ts'],
    // Each survivor waits for all of them.
    env: { MODEL_RUNS: '20' },
    sequence: { sequencer: LatestKillerFirst },
    // Loading Nest takes longer than most files' tests do.
    isolate: false,
    testTimeout: 2000,
    hookTimeout: 1000,
  },
});
