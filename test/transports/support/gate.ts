import { onTestFinished } from 'vitest';

/** Holds the handlers that wait at it until the test opens it. */
export function gate() {
  let open!: () => void;
  const opened = new Promise<void>((resolve) => (open = resolve));
  const state = {
    arrived: 0,
    open,
    wait() {
      state.arrived++;
      return opened;
    },
  };
  onTestFinished(open);
  return state;
}

/** Options of `expect.poll` that leave room for a loaded machine. */
export const PATIENTLY = { timeout: 20_000, interval: 10 };
