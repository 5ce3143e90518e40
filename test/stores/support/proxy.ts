import { once } from 'node:events';
import { type AddressInfo, connect, createServer, type Socket } from 'node:net';
import { onTestFinished } from 'vitest';

/**
 * What happens to a message that matches: it never arrives, or its answer never does, or it waits
 * until `restore` while other connections carry on.
 */
type Fault = 'lose-request' | 'lose-reply' | 'delay-request';

/** A loopback relay to a test's own server, which can do to a connection what a network does. */
export async function startProxy(serverPort: number) {
  const cuts = new Set<() => void>();
  let trap: { pattern: RegExp; spring: () => Fault | void } | undefined;
  let state: 'open' | 'refusing' | 'swallowing' = 'open';
  let delayMs = 0;
  let stalled: (() => void)[] | undefined;
  let delayed: (() => void)[] = [];

  const pass = (step: () => void): void => {
    if (stalled) stalled.push(step);
    else if (delayMs > 0) setTimeout(step, delayMs);
    else step();
  };

  const relay = createServer({ noDelay: true }, (client) => {
    if (state === 'refusing') return void client.destroy();
    const server = connect({ port: serverPort, host: '127.0.0.1', noDelay: true });
    const cut = () => {
      cuts.delete(cut);
      for (const socket of [client, server]) socket.destroy();
    };
    cuts.add(cut);
    let fault: Fault | void;
    const inTurn = (step: () => void) =>
      fault === 'delay-request' ? delayed.push(step) : pass(step);
    for (const socket of [client, server]) socket.on('error', cut).on('close', () => inTurn(cut));
    let isDead = false;
    const forward = (to: Socket, data: Buffer) => {
      isDead ||= state === 'swallowing';
      if (!isDead) inTurn(() => to.write(data));
    };
    client.on('data', (data: Buffer) => {
      if (trap?.pattern.test(data.toString('latin1'))) {
        fault = trap.spring();
        trap = undefined;
        if (fault === 'delay-request') delayed.push(() => (fault = undefined));
      }
      if (fault === 'lose-request') cut();
      else forward(server, data);
    });
    server.on('data', (data: Buffer) => (fault === 'lose-reply' ? cut() : forward(client, data)));
  });
  await once(relay.listen(0, '127.0.0.1'), 'listening');
  const cutAll = () => cuts.forEach((cut) => cut());
  onTestFinished(() => {
    relay.close();
    cutAll();
  });

  return {
    port: (relay.address() as AddressInfo).port,
    /** Acts once, before the next message that matches is passed on. */
    at(pattern: RegExp, spring: () => Fault | void) {
      trap = { pattern, spring };
    },
    get isArmed() {
      return trap !== undefined;
    },
    /** Adds this much to each round trip. */
    delay(roundTripMs: number) {
      delayMs = roundTripMs / 2;
    },
    /** Cuts every connection, and every new one until `restore`. */
    drop() {
      state = 'refusing';
      cutAll();
    },
    /** Holds all traffic until `restore`, which passes it on. */
    stall() {
      stalled ??= [];
    },
    /** A connection that carries anything before `restore` stays open, and silent for good. */
    swallow() {
      state = 'swallowing';
    },
    restore() {
      const steps = [...delayed, ...(stalled ?? [])];
      delayed = [];
      state = 'open';
      stalled = trap = undefined;
      for (const step of steps) step();
    },
  };
}
