import { fork } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { get } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { onTestFinished } from 'vitest';
import { type Backend, startOn, type Target } from '../../stores/support/backends.js';
import { POLICIES } from './policies.mjs';
import { type Order, startProvider } from './provider.js';

export type World = Awaited<ReturnType<typeof startWorld>>;
export type App = Awaited<ReturnType<World['startApp']>>;

/** A store, a provider, the apps that run between them, and what all of those write down. */
export async function startWorld({ kind, target }: Backend) {
  const where = target();
  const provider = await startProvider();
  const { limiter: auditor } = await startOn(where, { policies: POLICIES as any });
  const folder = mkdtempSync(join(tmpdir(), 'limiter-ledger-'));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  const ledgerFile = join(folder, 'ledger');
  writeFileSync(ledgerFile, '');
  /** By name. A status of 0 is a connection that broke. */
  const calls = new Map<string, { app: { wasKilled: boolean }; status?: number }>();

  async function startApp(route: Target = where, bug?: string) {
    const setup = JSON.stringify({ target: route, providerUrl: provider.url, ledgerFile, bug });
    const child = fork(new URL('app.mjs', import.meta.url), [setup], { execArgv: [] });
    const exited = once(child, 'exit');
    onTestFinished(() => (child.kill('SIGKILL'), exited.then(() => {})));
    const [url] = await Promise.race([once(child, 'message'), exited]);
    if (typeof url !== 'string') throw new Error(`An app ended with ${url} as it started`);

    const app = {
      wasKilled: false,
      /** Makes one call, reads it to its end, and gives its status. */
      async call(route: 'stream' | 'flat', order: Order) {
        const name = `call-${calls.size}`;
        const call: { app: typeof app; status?: number } = { app };
        calls.set(name, call);
        provider.orders.set(name, order);
        const query = `call=${name}&customer=${order.customer}&price=${order.input + order.output}`;
        return (call.status = await statusOf(`${url}/${route}?${query}`));
      },
      /** The app has no shutdown hooks, so either signal ends it at once. */
      async kill(signal: 'SIGKILL' | 'SIGTERM') {
        app.wasKilled = true;
        child.kill(signal);
        await exited;
      },
      stop: () => child.kill('SIGSTOP'),
      resume: () => child.kill('SIGCONT'),
      /** Closes it as a deployment would, once its store is up. Gives its exit code. */
      async close() {
        child.send('close');
        return (await exited)[0];
      },
    };
    return app;
  }

  const entries = (): any[] =>
    readFileSync(ledgerFile, 'utf8')
      .split('\n')
      .filter(Boolean)
      .map((line) => JSON.parse(line));
  return { kind, where, provider, auditor, calls, entries, startApp };
}

function statusOf(url: string) {
  return new Promise<number>((resolve) => {
    get(url, { agent: false }, (response) => {
      response.on('close', () => resolve(response.complete ? response.statusCode! : 0));
      response.on('error', () => {}).resume();
    }).on('error', () => resolve(0));
  });
}
