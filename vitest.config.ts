import { createRequire } from 'node:module';
import { fileURLToPath } from 'node:url';
import { defineConfig, type TestUserConfig } from 'vitest/config';
import { REQUIRED } from './test/support/servers/choice.mjs';

const local = (path: string): string => fileURLToPath(new URL(path, import.meta.url));

const NEED_SERVERS = ['test/{stores,integrations}/**/*.test.ts'];
/** A test of a command compiles it first. */
const SLOW = ['test/{faults,hostile}/**/*.test.ts', 'test/*/commands.test.ts'];
const NEED_BUILD = [
  'test/install/*.test.ts',
  'test/docs/{doc-comments,examples,types}.test.ts',
  'test/limiter/path-length.test.ts',
  'test/policy/cluster-warning.test.ts',
];
/** Every timer in these is fake, so they can share a process with each other. */
const ON_FAKE_TIMERS = ['test/outages/*.test.ts', 'test/limiter/{charge,ledger}*.test.ts'];
/** These fake the timers, reload modules, or change the time zone or Nest itself. */
const NEED_OWN_PROCESS = [
  'test/money/*.test.ts',
  'test/core/{calendar,time}.test.ts',
  'test/limiter/{fair-waiting,in-flight,waiting}.test.ts',
  'test/operations/metrics.test.ts',
  'test/quotas/charges.test.ts',
  'test/tools/replay.test.ts',
  'test/transports/{behaviours,graphql,kafka,nest-internals}.test.ts',
];
/** Hostile input, the soak, the second simulation, other versions of Node, a broker and a browser. */
const LEFT_TO_MATRIX = [
  'test/hostile/{input,memory}.test.ts',
  'test/tools/commands.test.ts',
  'test/faults/mixed-calls.test.ts',
  'test/stores/node-sqlite.test.ts',
  'test/integrations/{rabbitmq,sample-page}.test.ts',
];

const onServers = {
  exclude: REQUIRED === 'main' ? LEFT_TO_MATRIX : [],
  globalSetup: ['test/support/servers/global-setup.mjs'],
};

const suite = (name: string, include: string[], more?: TestUserConfig) => ({
  extends: true as const,
  test: { name, include, ...more },
});

export default defineConfig({
  resolve: {
    alias: [
      { find: /^nestjs-token-limiter$/, replacement: local('lib/index.ts') },
      { find: /^nestjs-token-limiter\/(core|llm|testing)$/, replacement: local('lib/$1/index.ts') },
      // Vite would pick the ES build, while Nest loads the CommonJS one.
      { find: /^graphql$/, replacement: createRequire(import.meta.url).resolve('graphql') },
    ],
  },
  test: {
    projects: [
      suite('quick', ['test/**/*.test.ts'], {
        exclude: [...NEED_SERVERS, ...SLOW, ...NEED_BUILD, ...ON_FAKE_TIMERS, ...NEED_OWN_PROCESS],
        // Importing Nest anew for each file would take as long as the tests do.
        isolate: false,
        setupFiles: ['test/support/shared-process.ts'],
      }),
      suite('fake-timers', ON_FAKE_TIMERS, { isolate: false }),
      suite('isolated', NEED_OWN_PROCESS),
      suite('built', NEED_BUILD),
      suite('stores', NEED_SERVERS, onServers),
      suite('faults', SLOW, onServers),
    ],
    setupFiles: ['reflect-metadata'],
    testTimeout: 60_000,
    hookTimeout: 60_000,
    expect: { poll: { timeout: 20_000 } },
  },
});
