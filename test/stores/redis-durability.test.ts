import { RedisStore } from 'nestjs-token-limiter';
import { expect, it } from 'vitest';
import { startService } from '../support/app.js';
import { describeClients, describeServers, startOn, storeOptions } from './support/backends.js';

const QUOTA = { key: 'user', limit: 10, period: 'month' } as const;
const WINDOW = { key: 'user', limit: 10, window: '1m' } as const;
const policies = { plan: QUOTA };
const ann = { user: { id: 'ann' } };

describeClients(
  ['Redis', 'Redis 6', 'Valkey', 'Cluster'],
  (backend) => {
    const { kind, target } = backend;
    const configure = async (maxmemory: string, policy: string) => {
      const node = backend.server.nodes?.[2] ?? backend.server;
      await node.command('CONFIG', 'SET', 'maxmemory', maxmemory);
      await node.command('CONFIG', 'SET', 'maxmemory-policy', policy);
    };
    const FIX = /volatile-lru.*noeviction.*allowDataLoss: true/;

    it('a quota stops start-up where one server evicts, or fails its first use', async () => {
      await configure('8mb', 'volatile-lru');
      await expect(startOn(target(), { policies })).rejects.toThrow(FIX);

      const { limiter, factory } = await startOn(target(), {
        policies: { plan: () => QUOTA, rate: WINDOW, trial: { ...QUOTA, dryRun: true } },
      });
      await expect(limiter.consume('plan', ann)).rejects.toThrow(FIX);
      await expect(factory.create('tenant', QUOTA).reserve('ann')).rejects.toThrow(FIX);
      expect(await limiter.consume(['rate', 'trial'], 'ann')).toMatchObject({ degraded: false });
    });

    it('a quota runs where nothing is evicted, or the app accepts the loss', async () => {
      const expectToRun = async (more?: object) => {
        const { limiter } = await startOn(target(), { policies, ...more });
        expect(await limiter.consume('plan', 'ann')).toMatchObject({ remaining: 9 });
      };
      await configure('0', 'allkeys-lru');
      await expectToRun();
      await configure('80mb', 'noeviction');
      await expectToRun();
      await configure('80mb', 'volatile-lru');
      const { client } = await storeOptions(target());
      await expectToRun({ store: new RedisStore(client, { allowDataLoss: 'true' }) });
    });

    if (kind === 'Cluster') return;

    it('a server that will not tell is trusted', async () => {
      await configure('80mb', 'volatile-lru');
      await backend.server.command('ACL', 'SETUSER', 'default', '-info');
      const clientOptions = { enableReadyCheck: false };
      const { limiter } = await startOn(target({ clientOptions }), { policies });
      expect(await limiter.consume('plan', 'ann')).toMatchObject({ remaining: 9 });
    });

    it('a server that start-up missed is found out before the first use', async () => {
      await configure('80mb', 'volatile-lru');
      const { options } = await storeOptions(target());
      await backend.server.freeze();
      const { limiter } = await startService({ ...options, storeTimeout: '200ms', policies });
      await expect(limiter.consume('plan', 'ann')).rejects.toMatchObject({ status: 503 });
      backend.server.thaw();
      const outcome = () =>
        limiter.consume('plan', 'ann').catch((error) => error.status ?? error.message);
      let first;
      await expect.poll(async () => (first = await outcome())).not.toBe(503);
      expect(first).toMatch(FIX);
    });
  },
  'test',
);

describeServers(['Sentinel'], ({ target }) => {
  it.each(['ioredis', 'iovalkey'])(
    'a quota stops start-up on a client of %s that would miss a planned failover',
    async (library) => {
      const asByDefault = target({ library, clientOptions: { failoverDetector: undefined } });
      await expect(startOn(asByDefault, { policies })).rejects.toThrow(
        /failoverDetector: true.*allowDataLoss: true/,
      );
      await startOn(asByDefault, { policies: { rate: WINDOW } });
      const { limiter } = await startOn(target({ library }), { policies });
      expect(await limiter.consume('plan', 'ann')).toMatchObject({ remaining: 9 });
    },
  );
});
