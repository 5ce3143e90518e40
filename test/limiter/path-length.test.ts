import { execFileSync } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { expect, it } from 'vitest';

it('a warm call passes few enough functions to be read in one sitting', () => {
  const script = fileURLToPath(new URL('support/count-functions.mjs', import.meta.url));
  const counts = JSON.parse(execFileSync(process.execPath, [script], { encoding: 'utf8' }));
  expect(counts.tryConsume).toBeGreaterThan(0);
  expect(counts.tryConsume).toBeLessThanOrEqual(65);
  expect(counts.chat).toBeGreaterThan(counts.tryConsume);
  expect(counts.chat).toBeLessThanOrEqual(200);
});
