import { Test } from '@nestjs/testing';
import { onTestFinished } from 'vitest';
import { recordingLogger } from '../support/app.js';
import { manualOf, type Release } from './releases.js';
import { type Backend, type ServerKind, storeOptions } from './support/backends.js';

/** Apps of any version, on a server that allows only what a release asked for. */

const STORES: Partial<Record<ServerKind, (version: any, client: any) => unknown>> = {
  Redis: ({ RedisStore }, client) => new RedisStore(client),
  Cluster: ({ RedisStore }, client) => new RedisStore(client),
  PostgreSQL: ({ PostgresStore }, client) => new PostgresStore(client),
  SQLite: ({ SqliteStore }, client) => new SqliteStore(client),
  MariaDB: ({ MySqlStore }, client) => new MySqlStore(client),
  MySQL: ({ MySqlStore }, client) => new MySqlStore(client),
  MongoDB: ({ MongoStore }, client) => new MongoStore(client.db()),
};

/** Makes the user, and its table, by the release's manual. Returns the client options to log in. */
export async function grantAsReleased(release: Release, { kind, server }: Backend) {
  if (kind === 'Redis' || kind === 'Cluster') {
    const rule = /^ACL SETUSER .*/m.exec(manualOf(release, 'redis'))![0].split(' ');
    const login = { username: 'limiter', password: 'change-me' };
    if (kind === 'Redis') return server.command(...rule).then(() => login);
    for (const node of server.nodes) await node.command(...rule, ...release.clusterCommands);
    return { redisOptions: login };
  }
  // SQLite has no users, and this MongoDB checks none.
  if (kind === 'SQLite' || kind === 'MongoDB') return undefined;
  const [heading, createUser] =
    kind === 'PostgreSQL' ? ['PostgreSQL', 'CREATE ROLE app LOGIN'] : ['MySQL', 'CREATE USER app'];
  const section = manualOf(release, 'databases').split(`\n## ${heading}\n`)[1];
  await server.query(`${createUser}; ${/```sql([^`]*)/.exec(section)![1]}`);
  return { user: 'app' };
}

/** Options for a process of one version, on a client of its own and the default prefix or table. */
export async function optionsOn({ kind, target }: Backend, version: any, clientOptions: unknown) {
  const { client, options } = await storeOptions(target({ clientOptions }));
  return { ...options, store: STORES[kind]!(version, client) };
}

export async function startVersion(version: any, options: object, controllers: any[] = []) {
  const imports = [version.RateLimitModule.forRoot(options)];
  const { logger, lines } = recordingLogger();
  const module = await Test.createTestingModule({ imports, controllers })
    .setLogger(logger)
    .compile();
  const app = module.createNestApplication({ forceCloseConnections: true });
  onTestFinished(() => app.close());
  await app.listen(0, '127.0.0.1');
  return {
    url: await app.getUrl(),
    factory: app.get(version.LimiterFactory),
    limiter: app.get(version.LimiterService),
    logs: lines,
  };
}
