import { readFile } from 'node:fs/promises';
import { resolve } from 'node:path';
import { parseArgs } from 'node:util';
import { readWholeNumber, runCommand } from '../command-line.js';
import { report } from './report.js';
import { readTrace } from './trace.js';

const USAGE =
  'Usage: npm run replay -- FILE [--budget 300000] [--window 1m] [--reserve 4096] [--ms-per-token 20]';

await runCommand(async () => {
  const { values, positionals } = parseArgs({
    allowPositionals: true,
    options: {
      budget: { type: 'string', default: '300000' },
      window: { type: 'string', default: '1m' },
      reserve: { type: 'string', default: '4096' },
      'ms-per-token': { type: 'string', default: '20' },
    },
  });
  if (positionals.length !== 1) throw new Error(USAGE);
  const options = {
    budget: readWholeNumber(values.budget, '--budget', 1, 1e15 - 1),
    window: values.window,
    reserve: readWholeNumber(values.reserve, '--reserve', 0, 1e9),
    msPerToken: readWholeNumber(values['ms-per-token'], '--ms-per-token', 0, 60_000),
  };
  // npm runs a script in the package's folder, and says in INIT_CWD where it was typed.
  const file = await readFile(resolve(process.env.INIT_CWD ?? '', positionals[0]));
  console.log(await report(readTrace(file), options));
});
