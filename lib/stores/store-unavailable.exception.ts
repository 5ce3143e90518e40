import { ServiceUnavailableException } from '@nestjs/common';

/** The 503 for a call that needs a store that is down. */
export class StoreUnavailableException extends ServiceUnavailableException {
  constructor(cause: unknown) {
    super('The rate limit store is unavailable', { cause, description: 'Service Unavailable' });
  }
}
