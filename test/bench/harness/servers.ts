import {
  HOW_TO_GET,
  isInstalled,
  startPostgres,
  startRedis,
} from '../../support/servers/index.mjs';

export type ServerName = 'redis' | 'postgres';

const SERVERS = {
  redis: {
    program: 'redis-server',
    async start() {
      const server = await startRedis();
      const info = String(await server.command('INFO', 'server'));
      return { ...server, version: `Redis ${/redis_version:(\S+)/.exec(info)?.[1]}` };
    },
  },
  postgres: {
    program: 'postgres',
    async start() {
      // Waiting for the disk would favour whoever commits least often, which is this package.
      const server = await startPostgres({ settings: { fsync: 'off' } });
      const [row] = await server.query('SHOW server_version');
      const [version] = String(Object.values(row)[0]).split(' ');
      return { ...server, version: `PostgreSQL ${version} with fsync off` };
    },
  },
} as const;

/**
 * The servers of one run. Each is started when the first row needs it, and its URL is put in
 * `BENCH_redis` or `BENCH_postgres` for the contenders to inherit.
 */
export class Servers {
  private readonly running: { version: string; stop(): Promise<void> }[] = [];

  get versions() {
    return this.running.map(({ version }) => version);
  }

  /** Gives the reason if the server cannot be had. */
  async start(name: ServerName | undefined): Promise<string | undefined> {
    if (!name || process.env[`BENCH_${name}`]) return undefined;
    const { program } = SERVERS[name];
    if (!isInstalled(program)) return `${program} is not installed (${HOW_TO_GET[program]})`;
    const server = await SERVERS[name].start();
    this.running.push(server);
    process.env[`BENCH_${name}`] = server.url;
    return undefined;
  }

  async stop() {
    await Promise.all(this.running.map((server) => server.stop()));
  }
}
