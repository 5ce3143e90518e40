import { invalid } from '../../core/bounds.js';
import { readFields } from '../../core/loose-input.js';
import { readWait } from '../../limiter/call-options.js';
import type { Wait } from '../../limiter/waiting/line.js';
import { keyText } from '../../policy/caller-key.js';
import { BadInputException, type RateLimitRequest } from '../../policy/request.js';

/** A handler's `@WaitForBudget`, checked. */
export class WaitSource {
  private readonly fields: [string, unknown][];
  private readonly subject: string;

  constructor(declared: unknown, label: string) {
    const subject = (this.subject = `@WaitForBudget on ${label}`);
    const fields = readFields(declared, ['maxWait', 'priority', 'tenant'], subject);
    if (fields.maxWait === undefined)
      throw invalid(`${subject}: maxWait`, "a duration such as '10s'", undefined);
    this.fields = Object.entries(fields);
    this.read(Object.fromEntries(this.fields.filter(([, value]) => typeof value !== 'function')));
  }

  /** Returns undefined for a request that is not to wait. */
  async of(request: RateLimitRequest, signal: AbortSignal): Promise<Wait | undefined> {
    const fields: Record<string, unknown> = {};
    for (const [field, value] of this.fields)
      fields[field] = typeof value === 'function' ? await value(request) : value;
    if (keyText(fields.tenant) === null) {
      throw new BadInputException('The tenant of the request must be a string or a number');
    }
    const wait = this.read(fields);
    return wait && { ...wait, signal };
  }

  private read(fields: Record<string, unknown>): Wait | undefined {
    try {
      return readWait(fields);
    } catch (cause) {
      throw new TypeError(`${this.subject}: ${(cause as Error).message}`, { cause });
    }
  }
}
