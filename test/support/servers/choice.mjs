import { HOW_TO_GET, isInstalled } from './programs.mjs';

/**
 * `REQUIRE_SERVERS` says what a run must cover. A test in it that lacks its server fails.
 *
 * - `main`: every suite on the main servers, and a few on one more of each other store.
 * - `all`: every suite on every server.
 * - Not set: every suite on the servers that are installed.
 */
export const REQUIRED = process.env.REQUIRE_SERVERS || undefined;
if (![undefined, 'main', 'all'].includes(REQUIRED)) {
  throw new Error(`REQUIRE_SERVERS must be main or all, not ${REQUIRED}`);
}

const MAIN = {
  programs: ['redis-server', 'postgres', 'mariadbd', 'mongod', 'valkey-server'],
  inFull: ['Redis', 'Cluster', 'PostgreSQL', 'SQLite'],
  inShort: ['MariaDB', 'MongoDB', 'Valkey'],
  // databases.test.ts has the stored formats of MariaDB and MongoDB.
  shortRun: /\/stores\/(?:contract|sequences|databases|hold-formats|mysql)\.test\.ts$/,
};

/** The programs that this run has a use for. */
export const PROGRAMS = REQUIRED === 'main' ? MAIN.programs : Object.keys(HOW_TO_GET);

/** Whether a test file runs on a kind of server, which needs these programs. */
export function runsOn(kind, programs, file) {
  if (REQUIRED === undefined) return programs.every(isInstalled);
  if (REQUIRED === 'all' || MAIN.inFull.includes(kind)) return true;
  return MAIN.inShort.includes(kind) && MAIN.shortRun.test(file);
}
