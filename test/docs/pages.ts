import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { marked, type Token } from 'marked';
import { ROOT } from './compiler.js';

function readPage(path: string) {
  const text = readFileSync(join(ROOT, path), 'utf8');
  const tokens: Token[] = [];
  void marked.walkTokens(marked.lexer(text), (token) => void tokens.push(token));
  return { path, text, tokens };
}

/** The Markdown at the top level and in `docs/`, each page with its tokens in one flat list. */
export const PAGES = ['.', 'docs']
  .flatMap((folder) => readdirSync(join(ROOT, folder)).map((name) => join(folder, name)))
  .filter((path) => path.endsWith('.md'))
  .map(readPage);
