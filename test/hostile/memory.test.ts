import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { describe, expect, it } from 'vitest';
import { ALGORITHMS } from '../support/model.js';

const SCENARIOS = fileURLToPath(new URL('scenarios.mjs', import.meta.url));
const TIME_CAP_MS = 180_000;

async function run(...args: string[]) {
  const flags = ['--expose-gc', '--max-old-space-size=512'];
  const { stdout } = await promisify(execFile)(process.execPath, [...flags, SCENARIOS, ...args], {
    timeout: TIME_CAP_MS,
  });
  return JSON.parse(stdout);
}

describe('in a 512 MB heap', { timeout: TIME_CAP_MS }, () => {
  it.each(ALGORITHMS)(
    '%s outlasts 3 million keys, refuses none, and keeps a limited one',
    async (algorithm) => {
      const { mb, ...outcome } = await run('manyKeys', algorithm);
      expect(outcome).toEqual({ refused: 0, isStillLimited: true });
      expect(mb).toBeLessThan(256);
    },
  );

  it('keeps neither 100 KB keys nor the strings that short keys were cut from', async () => {
    const { whole, cut, remaining } = await run('hugeKeys');
    expect(remaining).toBe(3);
    expect(whole).toBeLessThan(5);
    expect(cut).toBeLessThan(5);
  });

  it.each(ALGORITHMS)('%s stays small under floods', async (algorithm) => {
    const growth = await run('floods', algorithm);
    expect(Object.keys(growth)).toHaveLength(4);
    for (const [flood, mb] of Object.entries(growth)) expect(mb, flood).toBeLessThan(2);
  });

  it('keeps nothing of the slots that come and go behind one that is held', async () => {
    expect(await run('heldSlot')).toBeLessThan(2);
  });

  it.each(['0', '1'])(
    'keeps nothing of holds that were settled, after %s evictions',
    async (extra) => {
      expect(await run('settledHolds', extra)).toBeLessThan(2);
    },
  );

  it('keeps nothing of a store that was cleared', async () => {
    expect(await run('clearedStore')).toBeLessThan(2);
  });

  it('keeps no function of a limit that the factory was given', async () => {
    expect(await run('closures')).toBeLessThan(3);
  });

  it('lets 10,000 calls wait for a key, and refuses the rest', async () => {
    const { mb, refused } = await run('waiters');
    expect(refused).toBe(90_000);
    expect(mb).toBeLessThan(50);
  });

  it('gives back the memory of idle keys, retains no async context, and exits', async () => {
    const { busyMb, idleMb, retained } = await run('idleKeys');
    expect(retained).toBe(0);
    expect(busyMb).toBeGreaterThan(5);
    expect(idleMb).toBeLessThan(1.5);
  });
});
