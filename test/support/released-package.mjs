import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, mkdtempSync, renameSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';

/** Tests and benchmarks run from the top of the repository. */
const root = process.cwd();
/** From inside node_modules it finds the same Nest as the tests do. */
const cache = join(root, 'node_modules/.cache/nestjs-token-limiter');

export const git = (...args) => execFileSync('git', args, { maxBuffer: 1e8 });

function build(commit, folder) {
  mkdirSync(cache, { recursive: true });
  const draft = mkdtempSync(`${folder}-`);
  try {
    const input = git('archive', commit, 'lib', 'package.json', 'tsconfig.json');
    execFileSync('tar', ['-x'], { cwd: draft, input });
    const tsc = join(root, 'node_modules/.bin/tsc');
    execFileSync(tsc, ['-p', 'lib/tsconfig.esm.json', '--noCheck'], { cwd: draft });
    // Another run may have built it meanwhile.
    if (!existsSync(folder)) renameSync(draft, folder);
  } finally {
    rmSync(draft, { recursive: true, force: true });
  }
}

/** The package as it was at a commit, built on first use. */
export async function loadRelease({ commit }) {
  const folder = join(cache, commit);
  if (!existsSync(folder)) build(commit, folder);
  return import(pathToFileURL(join(folder, 'dist/esm/index.js')).href);
}
