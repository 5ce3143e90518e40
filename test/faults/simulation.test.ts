import { expect, it } from 'vitest';
import { ALL_SERVERS, isCovered, startBackend } from '../stores/support/backends.js';
import { REQUIRED } from '../support/servers/choice.mjs';
import { audit, heldIn } from './simulation/audit.js';
import { BUGS } from './simulation/planted-bugs.mjs';
import { simulate, simulateWith } from './simulation/run.js';

/** A run has to outlast a lease, so several servers have theirs at the same time. */
const AT_ONCE = 4;

const covered = ALL_SERVERS.filter(isCovered);
const groups = Array.from({ length: Math.ceil(covered.length / AT_ONCE) }, (_, index) =>
  covered.slice(index * AT_ONCE, (index + 1) * AT_ONCE),
);

it.for(groups.map((kinds) => [kinds.join(', '), kinds] as const))(
  'use, charges$ and the bill agree after crashes, stalls and lost messages, on %s',
  { timeout: 300_000 },
  async ([, kinds]) => {
    const backends = await Promise.all(kinds.map(startBackend));
    for (const { world, exitCodes } of await Promise.all(backends.map(simulate))) {
      const { faults, cutOff, charges } = await audit(world);
      const refused = [...world.calls.values()].filter(({ status }) => status === 503).length;
      const outages = world.entries().filter(({ type }) => type === 'store-down').length;
      if (process.env.SIMULATION_SEED)
        console.info(world.kind, { calls: world.calls.size, charges, refused, outages, cutOff });
      expect.soft(faults, world.kind).toEqual([]);
      expect.soft(await heldIn(world), `held on ${world.kind}`).toEqual([0, 0]);
      expect.soft(exitCodes, world.kind).toEqual([0, 0, 0]);
      // A run in which nothing worked would prove nothing, and nor would one with no call cut off.
      expect.soft(Math.min(charges, cutOff), world.kind).toBeGreaterThan(0);
    }
  },
);

// It checks the simulation and not the package, so it is left to the matrix.
it.runIf(isCovered('PostgreSQL') && REQUIRED !== 'main')(
  'finds planted bugs',
  { timeout: 300_000 },
  async () => {
    const backend = await startBackend('PostgreSQL');
    const faultsWith = async (bug: string) => {
      // Which message a fault hits is a matter of timing, so a run may pass a bug by.
      for (let run = 0; run < 8; run++) {
        const { world, end } = await simulateWith(bug, backend);
        const outages = () => world.entries().filter(({ type }) => type === 'store-up').length;
        await expect.poll(outages, { timeout: 60_000, interval: 250 }).toBeGreaterThanOrEqual(6);
        await end();
        const { faults } = await audit(world);
        if (faults.length > 0) return faults;
      }
      return [];
    };
    for (const faults of await Promise.all(Object.keys(BUGS).map(faultsWith))) {
      expect(faults).toContainEqual(expect.stringContaining('has used'));
    }
  },
);
