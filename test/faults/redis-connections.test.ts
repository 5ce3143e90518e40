import { once } from 'node:events';
import { type AddressInfo, connect, createServer, type Socket } from 'node:net';
import { expect, it, onTestFinished } from 'vitest';
import { describeClients, describeServers } from '../stores/support/backends.js';
import { stall, startFragile } from '../stores/support/faults.js';
import { startProxy } from '../stores/support/proxy.js';

/** A loopback relay that can forget its connections without closing them, as a NAT does. */
async function startForgetfulRelay(port: number) {
  const sockets: Socket[] = [];
  const relay = createServer((client) => {
    const server = connect(port, '127.0.0.1');
    sockets.push(
      client.on('error', () => {}),
      server.on('error', () => {}),
    );
    client.pipe(server).pipe(client);
  });
  await once(relay.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => {
    relay.close();
    for (const socket of sockets) socket.destroy();
  });
  return {
    port: (relay.address() as AddressInfo).port,
    forget: () => sockets.forEach((socket) => socket.unpipe()),
  };
}

const lostIn = (changes: { type: string }[]) =>
  changes.filter(({ type }) => type === 'correction-lost');

describeClients(['Redis', 'Redis 6', 'Valkey'], (backend) => {
  const { target } = backend;
  const command = (...args: unknown[]) => backend.server.command(...args);

  it.each([
    ['full', ['CONFIG', 'SET', 'maxmemory', 1], ['CONFIG', 'SET', 'maxmemory', 0]],
    [
      'forbidding',
      ['ACL', 'SETUSER', 'default', '-evalsha'],
      ['ACL', 'SETUSER', 'default', '+@all'],
    ],
  ])('delivers later a settle that a %s server refused', async (_, spoil, mend) => {
    const { limiter, peek, recovery, changes } = await startFragile(target());
    const reservation = await limiter.reserve('api', 'ann', { cost: 5 });
    await command(...spoil);
    await reservation.settle(2);
    await command(...mend);
    await recovery();
    await expect.poll(peek).toMatchObject({ remaining: 8, degraded: false });
    expect(lostIn(changes)).toEqual([]);
  });
});

describeServers(['Redis'], (backend) => {
  const { target } = backend;
  const command = (...args: unknown[]) => backend.server.command(...args);

  it.each(['ioredis', 'ioredis 5', 'iovalkey'])(
    'does not repeat a settle whose second copy was refused, through %s',
    async (library) => {
      const proxy = await startProxy(backend.server.port);
      const where = target({
        library,
        port: proxy.port,
        clientOptions: { retryStrategy: () => 1e6 },
      });
      const { limiter, client, peek, recovery, changes } = await startFragile(where, {
        storeTimeout: '20s',
      });
      const reservation = await limiter.reserve('api', 'ann', { cost: 2 });
      proxy.at(/evalsha/i, () => 'lose-reply');
      const settled = reservation.settle(5);
      await new Promise((resolve) => client.once('reconnecting', resolve));
      await command('ACL', 'SETUSER', 'default', '-evalsha');
      await client.connect();
      await settled;
      await command('ACL', 'SETUSER', 'default', '+@all');
      await recovery();
      await limiter.flush();
      expect(await peek()).toMatchObject({ remaining: 5, degraded: false });
      // The lane shows that the first copy ran.
      expect(lostIn(changes)).toEqual([]);
    },
  );

  it('charges once when a late second copy finds the script gone and its lane expired', async () => {
    const proxy = await startProxy(backend.server.port);
    const where = target({ port: proxy.port, clientOptions: { retryStrategy: () => 1e6 } });
    const { consume, peek, client } = await startFragile(where, { storeTimeout: '200ms' });
    await consume();
    proxy.at(/evalsha/i, () => 'lose-reply');
    const second = consume().catch(() => {});
    await new Promise((resolve) => client.once('reconnecting', resolve));
    await command('SCRIPT', 'FLUSH');
    client.once('connect', () => stall(4200));
    await client.connect();
    await second;
    await expect.poll(peek).toMatchObject({ degraded: false });
    expect(await peek()).toMatchObject({ remaining: 8 });
  });

  it.each([
    ['ioredis', () => ({ socketTimeout: 2000 })],
    [
      'node-redis',
      (port: number) => ({
        pingInterval: 500,
        socket: { host: '127.0.0.1', port, socketTimeout: 2000, reconnectStrategy: 500 },
      }),
    ],
  ])('replaces a dead connection of %s through socketTimeout', async (library, optionsFor) => {
    const { port, forget } = await startForgetfulRelay(backend.server.port);
    const where = target({ library, port, clientOptions: optionsFor(port) });
    const { consume, recovery, logs } = await startFragile(where);
    await consume();
    forget();
    expect(await consume('bob')).toMatchObject({ degraded: true });
    expect(logs.error).toEqual([expect.stringContaining('socketTimeout')]);
    await recovery();
    expect(await consume()).toMatchObject({ remaining: 8, degraded: false });
  });
});
