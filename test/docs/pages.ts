import { execFileSync } from 'node:child_process';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { marked, type Token } from 'marked';
import { RELEASES } from '../stores/releases.js';
import { ROOT } from './compiler.js';

export type Page = ReturnType<typeof pageOf>;

function pageOf(path: string, text: string) {
  const tokens: Token[] = [];
  void marked.walkTokens(marked.lexer(text), (token) => void tokens.push(token));
  return { path, text, tokens };
}

/** The Markdown at the top level and in `docs/`, each page with its tokens in one flat list. */
export const PAGES = ['.', 'docs']
  .flatMap((folder) => readdirSync(join(ROOT, folder)).map((name) => join(folder, name)))
  .filter((path) => path.endsWith('.md'))
  .map((path) => pageOf(path, readFileSync(join(ROOT, path), 'utf8')));

/** The manual of the first release, read from git. Its paths start with `released/`. */
export function releasedPages(): Page[] {
  const [{ commit }] = RELEASES;
  const git = (...args: string[]) => execFileSync('git', args, { cwd: ROOT, encoding: 'utf8' });
  return git('ls-tree', '-r', '--name-only', commit, 'README.md', 'docs')
    .split('\n')
    .filter((path) => path.endsWith('.md'))
    .map((path) => pageOf(`released/${path}`, git('show', `${commit}:${path}`)));
}
