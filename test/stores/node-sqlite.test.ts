import { execFile, spawnSync } from 'node:child_process';
import { promisify } from 'node:util';
import { expect, it } from 'vitest';

const SUITES = {
  node22: ['stores/contract', 'stores/sqlite'],
  node24: [
    ...['contract', 'sequences', 'databases', 'processes', 'sqlite'].map(
      (name) => `stores/${name}`,
    ),
    'faults/mixed-calls',
  ],
};

const has = (program: string) => spawnSync(program, ['-e', 'require("node:sqlite")']).status === 0;

// Node 20 has no node:sqlite, so the suites run again under later ones.
for (const [node, suites] of Object.entries(SUITES)) {
  it.skipIf(!has(node))(
    `passes them with node:sqlite in ${node}`,
    { timeout: 300_000 },
    async () => {
      const files = suites.map((suite) => `test/${suite}.test.ts`);
      const vitest = ['node_modules/vitest/vitest.mjs', 'run', '--maxWorkers=1', '-t', 'on SQLite'];
      const env = { ...process.env, SQLITE_LIBRARY: 'node:sqlite', NO_COLOR: '1' };
      const { stdout } = await promisify(execFile)(node, [...vitest, ...files], { env });
      expect(stdout).toContain(`Test Files  ${files.length} passed`);
    },
  );
}
