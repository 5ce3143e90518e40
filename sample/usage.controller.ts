import { Controller, Get, Req, UseGuards } from '@nestjs/common';
import { LimiterService, type LimitStatus } from 'nestjs-token-limiter';
import { ApiKeyGuard, type SignedInRequest } from './auth/api-key.guard.js';
import type { Plan } from './plans.js';

@Controller()
export class UsageController {
  constructor(private readonly limiter: LimiterService) {}

  /** It has no `@RateLimit`, so the module's `default` applies. */
  @Get('usage')
  @UseGuards(ApiKeyGuard)
  async usage(@Req() request: SignedInRequest): Promise<{ plan: Plan; limits: LimitStatus[] }> {
    const { limits } = await this.limiter.peek('plan', request);
    return { plan: request.user.plan, limits };
  }
}
