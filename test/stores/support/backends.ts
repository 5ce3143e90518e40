import { randomUUID } from 'node:crypto';
import type { RateLimitEvent, RateLimitOptions } from 'nestjs-token-limiter';
import { afterAll, beforeAll, beforeEach, describe, expect, onTestFinished } from 'vitest';
import { startService } from '../../support/app.js';
import { runsOn } from '../../support/servers/choice.mjs';
import {
  startCluster,
  startMongo,
  startMySql,
  startPgBouncer,
  startPostgres,
  startRedis,
  startSentinel,
  startSqlite,
} from '../../support/servers/index.mjs';
import { openStore } from './clients.mjs';

async function startBouncedPostgres() {
  const postgres = await startPostgres();
  const bouncer = await startPgBouncer(postgres);
  return { ...bouncer, stop: () => bouncer.stop().then(() => postgres.stop()) };
}

const redis = { needs: ['redis-server'], libraries: ['ioredis', 'node-redis'], topology: 'single' };
const postgres = { needs: ['postgres'], libraries: ['pg'], topology: 'single' };

/** `libraries` are few, since slow suites run through each. Only quick ones add `moreLibraries`. */
const SERVERS = {
  Redis: { ...redis, start: startRedis },
  'Redis 6': {
    ...redis,
    needs: ['redis-server-6'],
    libraries: ['ioredis 5'],
    moreLibraries: ['node-redis 4', 'node-redis 5'],
    start: () => startRedis({ program: 'redis-server-6' }),
  },
  Valkey: {
    ...redis,
    needs: ['valkey-server'],
    libraries: ['iovalkey'],
    start: () => startRedis({ program: 'valkey-server' }),
  },
  Sentinel: {
    ...redis,
    topology: 'sentinel',
    moreLibraries: ['iovalkey', 'ioredis 5', 'node-redis 5'],
    start: startSentinel,
  },
  Cluster: {
    ...redis,
    topology: 'cluster',
    moreLibraries: ['iovalkey', 'ioredis 5', 'node-redis 4', 'node-redis 5'],
    start: startCluster,
  },
  PostgreSQL: { ...postgres, start: startPostgres },
  PgBouncer: { ...postgres, needs: ['postgres', 'pgbouncer'], start: startBouncedPostgres },
  MariaDB: { needs: ['mariadbd'], libraries: ['mysql2'], topology: 'single', start: startMySql },
  MySQL: {
    needs: ['mysql-server'],
    libraries: ['mysql2/promise'],
    topology: 'single',
    start: () => startMySql({ program: 'mysql-server' }),
  },
  MongoDB: { needs: ['mongod'], libraries: ['mongodb'], topology: 'single', start: startMongo },
  SQLite: {
    needs: [],
    // node-sqlite.test.ts runs suites again under a Node that has the other one.
    libraries: [process.env.SQLITE_LIBRARY ?? 'better-sqlite3'],
    topology: 'single',
    start: startSqlite,
  },
};

export type ServerKind = keyof typeof SERVERS;
export const ALL_SERVERS = Object.keys(SERVERS) as ServerKind[];

/** Those that keep records through the same layer, one of each kind. */
export const DATABASES: ServerKind[] = ['PostgreSQL', 'MariaDB', 'MySQL', 'MongoDB', 'SQLite'];

/** What `openStore` takes. */
export type Target = Record<string, any>;

export interface Backend {
  kind: ServerKind;
  libraries: string[];
  /** Set once the suite runs. */
  server: any;
  /** Names a prefix or table that nothing has used, unless `changes` names one. */
  target: (changes?: Target) => Target;
}

function backendOn(kind: ServerKind): Backend {
  const { libraries, topology } = SERVERS[kind];
  const backend: Backend = {
    kind,
    libraries,
    server: undefined,
    target: (changes) => ({
      library: libraries[0],
      topology,
      port: backend.server.port,
      name: backend.server.name,
      space: `limits_${randomUUID().slice(0, 8)}`,
      ...changes,
    }),
  };
  return backend;
}

/** Whether this run covers a kind of server in the present test file. */
export const isCovered = (kind: ServerKind) =>
  runsOn(kind, SERVERS[kind].needs, expect.getState().testPath);

/** A server that is stopped when the test ends, for a test that has several at once. */
export async function startBackend(kind: ServerKind) {
  const backend = Object.assign(backendOn(kind), { server: await SERVERS[kind].start() });
  onTestFinished(() => backend.server.stop());
  return backend as Backend;
}

/**
 * Declares a suite for each kind of server, which is skipped unless this run covers it.
 *
 * @param lifetime `'test'` gives each test a server of its own to break.
 */
export function describeServers(
  kinds: ServerKind[],
  suite: (backend: Backend) => void,
  lifetime: 'suite' | 'test' = 'suite',
) {
  for (const kind of kinds) {
    describe.runIf(isCovered(kind))(`on ${kind}`, () => {
      const backend = backendOn(kind);
      const startServer = async () => {
        backend.server = await SERVERS[kind].start();
      };
      if (lifetime === 'suite') {
        beforeAll(startServer);
        afterAll(() => backend.server?.stop());
      } else {
        beforeEach(async () => {
          await startServer();
          // These run last to first, so the server outlives the test's clients.
          onTestFinished(() => backend.server.stop());
        });
      }
      suite(backend);
    });
  }
}

function describeLibraries(
  backend: Backend,
  libraries: string[],
  suite: (backend: Backend) => void,
) {
  describe.each(libraries)('through %s', (library) => {
    const target = (changes?: Target) => backend.target({ library, ...changes });
    suite(Object.assign(Object.create(backend), { target }));
  });
}

/** The same, with a suite for each of the server's usual client libraries. */
export function describeClients(
  kinds: ServerKind[],
  suite: (backend: Backend) => void,
  lifetime?: 'suite' | 'test',
) {
  describeServers(
    kinds,
    (backend) => describeLibraries(backend, backend.libraries, suite),
    lifetime,
  );
}

/** The same with older and rarer libraries too. Over all servers, each meets each of its topologies. */
export function describeEveryClient(
  kinds: ServerKind[],
  suite: (backend: Backend) => void,
  lifetime?: 'suite' | 'test',
) {
  const everyLibrary = (backend: Backend) => {
    const server = SERVERS[backend.kind];
    const more = 'moreLibraries' in server ? server.moreLibraries : [];
    describeLibraries(backend, [...backend.libraries, ...more], suite);
  };
  describeServers(kinds, everyLibrary, lifetime);
}

/** Options for a store on a client that is closed when the test ends. */
export async function storeOptions(target: Target) {
  const { store, client, ready, close } = openStore(target);
  onTestFinished(close);
  if (!target.skipsReady) await ready;
  // A busy test machine must not pass for an outage.
  return { client, options: { store, storeTimeout: '20s' } satisfies RateLimitOptions };
}

/** The module on a shared store, with the changes of state that it has announced. */
export async function startOn(target: Target, more?: RateLimitOptions) {
  const { client, options } = await storeOptions(target);
  const service = await startService({ ...options, ...more });
  const changes: Exclude<RateLimitEvent, { type: 'refused' }>[] = [];
  service.limiter.events$.subscribe((event) => event.type !== 'refused' && changes.push(event));
  return { ...service, client, changes, states: () => changes.map(({ type }) => type) };
}
