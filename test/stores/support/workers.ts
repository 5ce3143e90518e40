import { fork } from 'node:child_process';
import { once } from 'node:events';
import type { Policy } from 'nestjs-token-limiter';
import { onTestFinished } from 'vitest';
import type { Target } from './backends.js';

/**
 * An app in a process of its own, with default options and one policy, `api`. An unhandled
 * rejection ends it, which fails whatever waits for it.
 */
export async function startWorker(setup: { target: Target; policy: Policy; skewMs?: number }) {
  const child = fork(new URL('worker.mjs', import.meta.url), [JSON.stringify(setup)], {
    execArgv: [],
  });
  const exited = once(child, 'exit');
  const kill = async () => {
    child.kill('SIGKILL');
    await exited;
  };
  onTestFinished(kill);

  const next = (wanted: 'started' | 'working' | 'answer') =>
    new Promise<any>((resolve, reject) => {
      child.on('message', ({ event, value }: any) => event === wanted && resolve(value));
      void exited.then(([code]) => reject(new Error(`The worker ended with ${code}`)));
    });
  return {
    url: (await next('started')) as string,
    next,
    kill,
    ask(command: 'race' | 'consume' | 'endWork', argument?: unknown) {
      child.send([command, argument]);
      return next('answer');
    },
    /** Closes the app and its client, and gives the exit code. */
    async shutDown() {
      child.disconnect();
      return (await exited)[0];
    },
  };
}
