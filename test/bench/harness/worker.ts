import type { Contender, Round } from './row.js';

// The process of one contender. It loads only what that contender needs, and a fault ends it.
process.on('disconnect', () => process.exit());

const { method, setup }: Contender = JSON.parse(process.argv[2]);
const { start } = await import(`../methods/${method}.js`);
const round: Round = await start(setup);

process.on('message', async () => process.send!(await round()));
process.send!({});
