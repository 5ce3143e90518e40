import { beforeEach } from 'vitest';

// For tests that share a process. A memory store's sweeper outlives its test, and would set its
// next timer among the fake ones that a later test counts.

const KEPT = Symbol.for('leftover timers');
const shared = globalThis as { [KEPT]?: NodeJS.Timeout[] };

if (!shared[KEPT]) {
  const timers = (shared[KEPT] = [] as NodeJS.Timeout[]);
  for (const name of ['setTimeout', 'setInterval'] as const) {
    globalThis[name] = new Proxy(globalThis[name], {
      apply(set, self, args) {
        timers.push(Reflect.apply(set, self, args));
        return timers.at(-1);
      },
    }) as never;
  }
}

beforeEach(() => {
  for (const timer of shared[KEPT]!.splice(0)) if (!timer.hasRef()) timer.close();
});
