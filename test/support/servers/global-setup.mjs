import { PROGRAMS, REQUIRED } from './choice.mjs';
import { HOW_TO_GET, isInstalled } from './programs.mjs';

/** Tells, after the results, which suites lacked a server. A required one fails the run. */
export default function reportMissingServers() {
  const missing = PROGRAMS.filter((program) => !isInstalled(program))
    .map((program) => `  No ${program} on PATH (${HOW_TO_GET[program]})`)
    .join('\n');
  if (missing === '') return undefined;
  if (REQUIRED) {
    throw new Error(`REQUIRE_SERVERS is ${REQUIRED}, and these suites cannot run:\n${missing}`);
  }
  return () => console.warn(`Suites that need these servers were skipped:\n${missing}`);
}
