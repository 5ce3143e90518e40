import { once } from 'node:events';
import { type AddressInfo, connect, createServer, type Socket } from 'node:net';
import { onTestFinished } from 'vitest';

/** What happens to a message that matches: it never arrives, or its answer never does. */
type Fault = 'lose-request' | 'lose-reply';

/** A loopback relay to a test's own server, which can cut a connection at a chosen message. */
export async function startProxy(serverPort: number) {
  const sockets = new Set<Socket>();
  let trap: { pattern: RegExp; spring: () => Fault | void } | undefined;

  const relay = createServer({ noDelay: true }, (client) => {
    const server = connect({ port: serverPort, host: '127.0.0.1', noDelay: true });
    const cut = () => [client, server].forEach((socket) => socket.destroy());
    for (const socket of [client, server]) sockets.add(socket.on('error', cut).on('close', cut));
    let fault: Fault | void;
    client.on('data', (data) => {
      if (trap?.pattern.test(data.toString('latin1'))) {
        fault = trap.spring();
        trap = undefined;
      }
      if (fault === 'lose-request') cut();
      else server.write(data);
    });
    server.on('data', (data) => (fault === 'lose-reply' ? cut() : client.write(data)));
  });
  await once(relay.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => {
    relay.close();
    for (const socket of sockets) socket.destroy();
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
  };
}
