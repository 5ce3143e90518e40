import { logger } from '../../log.js';
import type { Origin } from '../transport.js';
import { type ProxyTrust, trustsEveryProxy, trustsPeer } from './proxy-trust.js';

const SHARED = 'Behind a proxy, all callers share one budget until you';

/** Warns once of each mistake with proxies. */
export class ProxyWarnings {
  private hasCheckedTrust = false;
  private hasWarnedOfUntrusted = false;
  private hasWarnedOfHeader = false;

  /** @param ownHeader The name in the `addressHeader` option. */
  constructor(
    private readonly trust: ProxyTrust,
    private readonly ownHeader: string | undefined,
  ) {}

  /** The header came. It is `ignored` if the connection's own address counted all the same. */
  noteForwarded(sender: string | undefined, ignored: boolean): void {
    const { trust, ownHeader } = this;
    const name = ownHeader ?? 'X-Forwarded-For';
    if (!this.hasCheckedTrust) {
      this.hasCheckedTrust = true;
      if (trustsEveryProxy(trust)) {
        logger.warn(
          `Every proxy is trusted, so a caller can choose its own address with ${name}. ` +
            'Set trustProxy in RateLimitModule to the number of your proxies, or their addresses.',
        );
      }
    }
    if (this.hasWarnedOfUntrusted || !ignored || sender === undefined) return;
    // A trusted proxy may forward for a caller on its own host.
    if (trustsPeer(trust, sender)) return;
    this.hasWarnedOfUntrusted = true;
    logger.warn(
      `${name} came from an address that is not trusted, and was ignored. ` +
        `${SHARED} set trustProxy in RateLimitModule, such as 1.`,
    );
  }

  /** A trusted proxy sent the app's own header, with no address in it. */
  noteUnreadable(): void {
    this.warnOfHeader(`${this.ownHeader} came from a trusted proxy, but held no address`);
  }

  /** The header did not come, as with a direct caller or a balancer's health check. */
  noteMissing(headers: Origin['headers'], address: string | undefined): void {
    if (this.hasWarnedOfHeader) return;
    const { ownHeader } = this;
    const other = headers && otherHeaderIn(headers);
    if (other) {
      this.warnOfHeader(`A request had ${other} but no ${ownHeader ?? 'X-Forwarded-For'}`);
    } else if (address === undefined && !ownHeader) {
      this.warnOfHeader('A request had no address, as over a unix socket, and no X-Forwarded-For');
    }
  }

  private warnOfHeader(finding: string): void {
    if (this.hasWarnedOfHeader) return;
    this.hasWarnedOfHeader = true;
    logger.warn(
      `${finding}. ${SHARED} set addressHeader in RateLimitModule to the header in which it ` +
        'names the caller, with trustProxy.',
    );
  }
}

/** The headers in which proxies most often name the caller. */
function otherHeaderIn(headers: NonNullable<Origin['headers']>): string | undefined {
  if (headers['x-forwarded-for'] !== undefined) return 'x-forwarded-for';
  if (headers.forwarded !== undefined) return 'forwarded';
  if (headers['x-real-ip'] !== undefined) return 'x-real-ip';
  return headers['cf-connecting-ip'] === undefined ? undefined : 'cf-connecting-ip';
}
