import type { Store, StoreSettings } from '../store.js';
import type { Driver } from './driver.js';
import { LeasingStore } from './leasing-store.js';
import { SharedStore } from './shared-store.js';

/** Puts batching, outages and leases round a driver. They are the same for every server. */
export function openSharedStore(driver: Driver, settings: StoreSettings): Store {
  return new LeasingStore(new SharedStore(driver, settings), settings.clock);
}
