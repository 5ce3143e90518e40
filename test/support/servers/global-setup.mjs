import { HOW_TO_GET, isInstalled } from './programs.mjs';

const SUITES = {
  'redis-server': 'Redis, Sentinel and Cluster',
  'valkey-server': 'Valkey',
  postgres: 'PostgreSQL and PgBouncer',
  pgbouncer: 'PgBouncer',
};

/** Tells, after the results, which suites lacked a server. `REQUIRE_SERVERS=1` fails the run. */
export default function reportMissingServers() {
  const missing = Object.keys(HOW_TO_GET)
    .filter((program) => !isInstalled(program))
    .map((program) => `  ${SUITES[program]}: no ${program} on PATH (${HOW_TO_GET[program]})`)
    .join('\n');
  if (missing === '') return undefined;
  if (process.env.REQUIRE_SERVERS === '1') {
    throw new Error(`REQUIRE_SERVERS is set, and these suites cannot run:\n${missing}`);
  }
  return () => console.warn(`Suites that need these servers were skipped:\n${missing}`);
}
