import { afterAll, vi } from 'vitest';

// The next file runs in this process, and must find it as this one did.
afterAll(() => {
  vi.useRealTimers();
  vi.restoreAllMocks();
  vi.unstubAllEnvs();
  vi.unstubAllGlobals();
});

// A timer that an earlier file left running may set its successor on this file's fake clock.
vi.getTimerCount = () => {
  throw new Error('A file that counts timers belongs in NEED_OWN_PROCESS, in vitest.config.ts');
};
