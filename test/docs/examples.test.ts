import { expect, it } from 'vitest';
import { hasReleases } from '../stores/releases.js';
import { compile } from './compiler.js';
import { type Page, PAGES, releasedPages } from './pages.js';

const examplesIn = ({ path, text, tokens }: Page) =>
  tokens
    .flatMap((token) =>
      token.type === 'code' && /^(?:ts|typescript)\b/.test(token.lang ?? '') ? [token.text] : [],
    )
    .map((code: string, index) => {
      // Blank lines stand in for the page above it, so that an error gives the page's line number.
      const above = text.slice(0, Math.max(text.indexOf(code), 0)).replaceAll(/[^\n]/g, '');
      return { name: `${path}.${index + 1}.ts`, source: above + code };
    });

const examples = PAGES.flatMap(examplesIn);
const released = hasReleases ? releasedPages().flatMap(examplesIn) : [];

const { fileOf, errorsIn } = compile({
  ...Object.fromEntries([...examples, ...released].map(({ name, source }) => [name, source])),
  'mistake.ts': `import { RateLimit } from 'nestjs-token-limiter'; RateLimit({ limit: 1, ttl: 1 });`,
});

it.for(examples.map(({ name }) => name))('%s compiles', (name) => {
  expect(errorsIn(fileOf(name))).toEqual([]);
});

it.skipIf(!hasReleases)('the examples of the first release still compile', () => {
  expect(released).toHaveLength(40);
  expect(released.flatMap(({ name }) => errorsIn(fileOf(name)))).toEqual([]);
});

it('would notice an example that misuses the package', () => {
  expect(errorsIn(fileOf('mistake.ts'))).toEqual([expect.stringContaining("'ttl'")]);
});
