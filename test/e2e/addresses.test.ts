import fc from 'fast-check';
import { RateLimit } from 'nestjs-token-limiter';
import { describe, expect, it } from 'vitest';
import { PLATFORMS, startApp, startService } from '../support/app.js';
import { from, perMinute, routeWith } from '../support/controllers.js';

describe.each(PLATFORMS)('on %s', (platform) => {
  async function start(options, platformTrust?) {
    let ip: string;
    const { get, logs } = await startApp({
      platform,
      options,
      controllers: [routeWith(RateLimit(perMinute(1000, { key: (request) => (ip = request.ip) })))],
      fastify: { trustProxy: platformTrust },
      configure: (app) =>
        platform === 'express' &&
        app
          .getHttpAdapter()
          .getInstance()
          .set('trust proxy', platformTrust ?? false),
    });
    return { logs, ipOf: (forwarded: string) => get('/', from(forwarded)).then(() => ip) };
  }

  it.each([
    [1, '10.0.0.2'],
    [' 2 ', '10.0.0.1'],
    ['loopback, 10.0.0.0/8', '203.0.113.7'],
    [['127.0.0.1', '10.0.0.2'], '10.0.0.1'],
  ])(
    'follows the proxies that trustProxy: %j trusts, without a warning',
    async (trustProxy, expected) => {
      const { ipOf, logs } = await start({ trustProxy });
      expect(await ipOf('198.51.100.9, 203.0.113.7, 10.0.0.1:80, 10.0.0.2:443')).toBe(expected);
      expect(logs.warn).toEqual([]);
    },
  );

  it('follows the platform’s setting, unless it has its own', async () => {
    expect(await (await start({}, 'loopback')).ipOf('198.51.100.9, 203.0.113.7')).toBe(
      '203.0.113.7',
    );
    expect(await (await start({ trustProxy: 'false' }, 'loopback')).ipOf('203.0.113.7')).toBe(
      '127.0.0.1',
    );
  });

  it('ignores an untrusted X-Forwarded-For, and warns once', async () => {
    const { ipOf, logs } = await start({});
    expect([await ipOf('203.0.113.7'), await ipOf('203.0.113.8')]).toEqual([
      '127.0.0.1',
      '127.0.0.1',
    ]);
    expect(logs.warn).toEqual([expect.stringMatching(/not trusted.*set trustProxy/)]);
  });

  it.each([
    [{}, true],
    [{ trustProxy: true }, false],
    [{ trustProxy: '0.0.0.0/1,128.0.0.0/1' }, false],
  ])('warns once when every proxy is trusted (%#)', async (options, platformTrust) => {
    const { ipOf, logs } = await start(options, platformTrust);
    await ipOf('203.0.113.7');
    await ipOf('203.0.113.8');
    expect(logs.warn).toEqual([expect.stringMatching(/Every proxy is trusted/)]);
  });

  it('drops the port and the IPv4 mapping before it applies the prefix', async () => {
    const { ipOf } = await start({ trustProxy: 1, ipv6Prefix: '48' });
    const expected = {
      '::ffff:192.0.2.1': '192.0.2.1',
      '::FFFF:c000:201': '192.0.2.1',
      '[::ffff:192.0.2.1]:80': '192.0.2.1',
      '[2001:DB8:1:ffff::1]:443': '2001:db8:1::/48',
      'fe80::1%eth0': 'fe80::/48',
      'not-an-address': 'unknown',
      '010.0.0.1': 'unknown',
    };
    for (const [forwarded, ip] of Object.entries(expected))
      expect(await ipOf(forwarded), forwarded).toBe(ip);
  });
});

describe('fuzzing', () => {
  async function reader(ipv6Prefix: number) {
    let ip: string;
    const { limiter } = await startService({
      ipv6Prefix,
      policies: { p: perMinute(1, { key: (request) => (ip = request.ip) }) },
    });
    return (address: string) =>
      limiter.peek('p', { socket: { remoteAddress: address } }).then(() => ip);
  }

  it.each([1, 56, 64, 77, 128])(
    'gives two IPv6 addresses one key exactly when %i bits agree',
    async (prefix) => {
      const ipOf = await reader(prefix);
      const inFull = (bits: bigint) =>
        bits
          .toString(16)
          .padStart(32, '0')
          .replaceAll(/(.{4})(?!$)/g, '$1:');
      const group = fc.oneof(fc.constant(0), fc.nat(0xffff));
      const address = fc
        .tuple(fc.integer({ min: 0x101, max: 0xffff }), ...Array(7).fill(group))
        .map((groups) => groups.reduce((bits, each) => (bits << 16n) | BigInt(each), 0n));
      const property = fc.asyncProperty(address, fc.nat(127), async (bits, flipped) => {
        const shortened = new URL(`http://[${inFull(bits)}]:8080`).host;
        expect(await ipOf(shortened)).toBe(await ipOf(inFull(bits).toUpperCase()));
        expect(
          (await ipOf(inFull(bits ^ (1n << BigInt(127 - flipped))))) === (await ipOf(shortened)),
        ).toBe(flipped >= prefix);
      });
      await fc.assert(property, { seed: 5, numRuns: 300 });
    },
  );

  it('reads a mapped IPv4 address that is written in full', async () => {
    const ipOf = await reader(56);
    expect(await ipOf('0:0:0:0:0:ffff:192.0.2.1')).toBe('192.0.2.1');
    expect(await ipOf('0000:0000:0000:0000:0000:FFFF:C000:0202')).toBe('192.0.2.2');
  });

  it('makes an address or "unknown" of any text', async () => {
    const ipOf = await reader(56);
    const scraps = fc.constantFrom(
      '::',
      ':',
      ':',
      '.',
      '1',
      'ffff',
      '1.2.3.4',
      '[',
      ']',
      '%',
      'a',
      ' ',
      '256',
      '0',
      '\0',
    );
    const property = fc.asyncProperty(fc.array(scraps, { maxLength: 9 }), async (parts) => {
      expect(await ipOf(parts.join(''))).toMatch(/^(unknown|\d+\.\d+\.\d+\.\d+|[\da-f:]+\/56)$/);
    });
    await fc.assert(property, { seed: 6, numRuns: 10_000 });
  });
});
