import { Body, Controller, HttpCode, Post, UnauthorizedException } from '@nestjs/common';
import { RateLimit } from 'nestjs-token-limiter';
import { Accounts } from './accounts.js';

@Controller()
export class LoginController {
  constructor(private readonly accounts: Accounts) {}

  /** Good logins are free. The first limit guards one account, and the second all of them. */
  @Post('login')
  @HttpCode(200)
  @RateLimit(
    {
      key: ({ body }) => body.username,
      limit: 5,
      window: '15m',
      count: 'failures',
      blockFor: '15m',
    },
    { key: 'ip', limit: 100, window: '15m', count: 'failures' },
  )
  login(
    @Body('username') username: unknown,
    @Body('password') password: unknown,
  ): { apiKey: string } {
    const isText = typeof username === 'string' && typeof password === 'string';
    const account = isText && this.accounts.withPassword(username, password);
    if (!account) throw new UnauthorizedException('Wrong username or password');
    return { apiKey: account.apiKey };
  }
}
