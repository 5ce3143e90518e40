import { Controller, Get, UnauthorizedException, UseGuards } from '@nestjs/common';
import { leftIn, perMinute, TokenGuard } from '../support/controllers.js';
import { ALGORITHMS } from '../support/model.js';

/** An app with every kind of budget. Each version needs classes with its own decorators. */
export function shopOf({ RateLimit, TokenCost }: any, hasQuotas: boolean) {
  @Controller('items')
  @RateLimit(perMinute(50))
  class Items {
    @Get()
    list() {}

    @Get(':id/price')
    @RateLimit(perMinute(50, { name: 'own' }), { limit: 50, window: '250ms', key: 'global' })
    price() {}

    @Get('search')
    @RateLimit('search', perMinute(50, { key: ({ headers }: any) => headers['x-team'] }))
    search() {}
  }

  @Controller('old-items')
  class OldItems extends Items {}

  @Controller()
  class Shop {
    @Get('home')
    home() {}

    @Get('chat')
    @UseGuards(TokenGuard)
    @RateLimit('plan')
    @TokenCost({ estimate: 100, actual: () => 7 })
    chat() {
      return 'hello';
    }

    @Get('login')
    @RateLimit(perMinute(3, { count: 'failures', blockFor: '1h' }))
    login() {
      throw new UnauthorizedException();
    }
  }

  const quotas = ['day', 'week', 'month', 'year', 'lifetime'].map((period) => ({
    key: 'user',
    limit: 1000,
    period,
  }));
  const options = {
    trustProxy: 1,
    always: { limit: 1000, window: '1h' },
    default: perMinute(50),
    policies: {
      search: perMinute(50),
      plan: () => [
        ...ALGORITHMS.map((algorithm, index) => ({
          key: 'user',
          limit: 1000,
          window: `${index + 1}d`,
          algorithm,
        })),
        { key: 'user', limit: 50, window: '1m', unit: 'requests', count: 'successes' },
        ...(hasQuotas ? quotas : []),
      ],
    },
  };
  return { options, controllers: [Items, OldItems, Shop] };
}

/** Sends each request to the two apps in turn, and returns what every limit had left. */
export async function browse(urls: string[]) {
  const paths = ['items', 'items/7/price', 'items/search', 'old-items', 'home', 'chat', 'login'];
  const callers = [
    { 'x-forwarded-for': '203.0.113.9', authorization: 'user ann', 'x-team': 'red' },
    { 'x-forwarded-for': '2001:db8::1', authorization: 'user 42' },
  ] as Record<string, string>[];
  const seen = [];
  for (const url of [...urls, ...urls, ...urls]) {
    for (const path of paths) {
      for (const headers of callers) {
        const response = await fetch(`${url}/${path}`, { headers });
        await response.text();
        const left = leftIn({ headers: Object.fromEntries(response.headers) });
        seen.push({ path, status: response.status, left });
      }
    }
  }
  return seen;
}
