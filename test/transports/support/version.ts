import { readFileSync } from 'node:fs';

const manifest = new URL('../../../node_modules/@nestjs/core/package.json', import.meta.url);

export const NEST_MAJOR = parseInt(JSON.parse(readFileSync(manifest, 'utf8')).version);
