import { onTestFinished } from 'vitest';
import type { Backend, Target } from '../stores/support/backends.js';
import { openStore } from '../stores/support/clients.mjs';
import { startProxy } from '../stores/support/proxy.js';

/** The message that makes a write last, on each kind of server. */
const WRITE = /evalsha|COMMIT$|COMMIT\0|ON DUPLICATE KEY|commitTransaction/i;

/** One app's way to the store. Each fault starts something, and returns what ends it. */
export interface Route {
  target: Target;
  faults: ((client: any) => (() => void) | Promise<() => void>)[];
}

/** What can go wrong on a kind of server, without the server losing data. */
export async function routeTo({ kind, server }: Backend, target: Target): Promise<Route> {
  if (kind === 'SQLite') return { target, faults: sqliteFaults(target) };
  // These clients find the servers' own addresses, and would go round a relay.
  if (kind === 'Cluster') return { target, faults: server.nodes.map(pausing) };
  if (kind === 'Sentinel') {
    // A pause must not become a failover, which loses what the old master takes as it wakes.
    await server.sentinel.command(
      'SENTINEL',
      'SET',
      server.name,
      'down-after-milliseconds',
      60_000,
    );
    return { target, faults: [pausing(server.master)] };
  }

  const link = await startProxy(target.port);
  const starts = [
    () => link.drop(),
    () => link.stall(),
    () => link.at(WRITE, () => 'lose-reply'),
    () => link.at(WRITE, () => 'lose-request'),
    () => link.at(WRITE, () => link.stall()),
    () => link.at(WRITE, () => 'delay-request'),
  ];
  return {
    target: { ...target, port: link.port },
    faults: starts.map((start) => () => (start(), () => link.restore())),
  };
}

const pausing = (server: any) => async () => {
  await server.freeze();
  return () => server.thaw();
};

function sqliteFaults(target: Target): Route['faults'] {
  const { client: rival, close } = openStore(target);
  onTestFinished(close);
  rival.exec('PRAGMA busy_timeout = 0');
  const lock = () => {
    try {
      rival.exec('BEGIN IMMEDIATE');
    } catch {
      // Another app's fault holds the lock already.
      return () => {};
    }
    return () => rival.exec('COMMIT');
  };
  const makeReadOnly = (client: any) => {
    client.exec('PRAGMA query_only = ON');
    return () => client.exec('PRAGMA query_only = OFF');
  };
  return [lock, makeReadOnly];
}
