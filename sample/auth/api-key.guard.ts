import {
  type CanActivate,
  type ExecutionContext,
  Injectable,
  UnauthorizedException,
} from '@nestjs/common';
import type { Request } from 'express';
import { type Account, Accounts } from './accounts.js';

export type SignedInRequest = Request & { user: Account };

/** Sets `request.user`. The limits that need a user wait for this guard by themselves. */
@Injectable()
export class ApiKeyGuard implements CanActivate {
  constructor(private readonly accounts: Accounts) {}

  canActivate(context: ExecutionContext): boolean {
    const request = context.switchToHttp().getRequest<SignedInRequest>();
    const apiKey = /^Bearer +(\S+)$/i.exec(request.headers.authorization ?? '')?.[1];
    const account = apiKey && this.accounts.withApiKey(apiKey);
    if (!account) throw new UnauthorizedException('Send a valid API key as a Bearer token');
    request.user = account;
    return true;
  }
}
