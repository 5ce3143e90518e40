import { afterAll, vi } from 'vitest';

/** For the files that run one after another in the same process. */

const useFakeTimers = vi.useFakeTimers.bind(vi);

// A timer that an earlier file left running would set its successors on this file's fake clock.
vi.useFakeTimers = (config) => {
  if (config?.toFake?.join() === 'Date') return useFakeTimers(config);
  throw new Error('A file that fakes timers belongs in NEED_OWN_PROCESS, in vitest.config.ts');
};

afterAll(() => {
  vi.useFakeTimers = useFakeTimers;
  vi.useRealTimers();
  vi.restoreAllMocks();
  vi.unstubAllEnvs();
  vi.unstubAllGlobals();
});
