import { inBackground } from '../../core/background.js';
import type { RuleClaim } from '../../policy/rule.js';

const LONGEST_OPEN_MS = 3_600_000;
const MAX_OPEN = 10_000;

interface OpenCharge {
  /** Takes what it holds to be final. It may still be settled afterwards. */
  expire(): unknown;
  forgetLocal(reset: readonly RuleClaim[]): void;
}

/** A charge's place among the unsettled ones. */
export class Listing {
  timer: NodeJS.Timeout | undefined = undefined;

  /** @param charge Cleared when it leaves, since the tables that a `Set` has outgrown keep this alive. */
  constructor(public charge: OpenCharge | undefined) {}
}

/**
 * The open charges that hold on a quota, or whose final cost somebody waits to hear of. Nothing tells
 * that one will never be settled, so it expires after an hour, or when too many are open.
 */
export class Unsettled {
  private readonly listings = new Set<Listing>();

  get charges(): OpenCharge[] {
    return [...this.listings].map(({ charge }) => charge as OpenCharge);
  }

  /** @param known The charge's last listing, which stands unless it has ended. */
  list(charge: OpenCharge, known: Listing | undefined): Listing {
    const { listings } = this;
    if (known?.charge) return known;
    if (listings.size === MAX_OPEN) this.expire(listings.values().next().value as Listing);
    const listing = new Listing(charge);
    listing.timer = inBackground(LONGEST_OPEN_MS, () => this.expire(listing));
    listings.add(listing);
    return listing;
  }

  unlist(listing: Listing): void {
    clearTimeout(listing.timer);
    listing.charge = listing.timer = undefined;
    this.listings.delete(listing);
  }

  /** Returns whether there were any. */
  expireAll(): boolean {
    const listings = [...this.listings];
    for (const listing of listings) this.expire(listing);
    return listings.length > 0;
  }

  private expire(listing: Listing): void {
    const { charge } = listing;
    this.unlist(listing);
    charge?.expire();
  }
}
