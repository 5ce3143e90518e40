import { existsSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { expect, it } from 'vitest';
import { ROOT } from './compiler.js';
import { PAGES } from './pages.js';

/** The anchors that GitHub gives a page's headings. */
function anchorsOf(path: string): string[] {
  const tokens = PAGES.find((page) => page.path === path)?.tokens ?? [];
  return tokens
    .flatMap((token) => (token.type === 'heading' ? [token.text.toLowerCase()] : []))
    .map((heading) => heading.replaceAll(/[^\p{L}\p{N} _-]/gu, '').replaceAll(' ', '-'));
}

function leadsSomewhere(from: string, href: string) {
  const [file, anchor] = href.split('#');
  const path = file === '' ? from : join(dirname(from), file);
  return existsSync(join(ROOT, path)) && (anchor === undefined || anchorsOf(path).includes(anchor));
}

it.for(PAGES)('the links in $path lead to files and headings that exist', ({ path, tokens }) => {
  const broken = tokens
    .flatMap((token) => (token.type === 'link' || token.type === 'image' ? [token.href] : []))
    .filter((href) => !URL.canParse(href) && !leadsSomewhere(path, href));
  expect(broken).toEqual([]);
});
