import {
  applyDecorators,
  type CanActivate,
  Controller,
  type ExecutionContext,
  Injectable,
  type NestInterceptor,
  UnauthorizedException,
  All,
} from '@nestjs/common';
import { retry } from 'rxjs';

/** Runs a handler a second time if it fails. */
export const again: NestInterceptor = {
  intercept: (_context, next) => next.handle().pipe(retry(1)),
};

/** Takes `Authorization: user NAME` as proof of being NAME. */
@Injectable()
export class TokenGuard implements CanActivate {
  async canActivate(context: ExecutionContext) {
    const request = context.switchToHttp().getRequest();
    const id = /^user (.+)/.exec(request.headers.authorization ?? '')?.[1];
    if (!id) throw new UnauthorizedException();
    request.user = { id };
    return true;
  }
}

export const as = (user: string, call: object = {}) => ({
  ...call,
  headers: { authorization: `user ${user}` },
});

export const from = (address: string, headers = {}) => ({
  headers: { 'x-forwarded-for': address, ...headers },
});

/** A controller whose one handler, `Limited.get`, answers any method at `/` with a 200. */
export function routeWith(...decorators: MethodDecorator[]) {
  @Controller()
  class Limited {
    @All()
    @applyDecorators(...decorators)
    get() {}
  }
  return Limited;
}

export const perMinute = (limit, more = {}) => ({ limit, window: '1m', ...more });

/** What each limit has left, by its name, from a reply's `RateLimit` header. */
export function leftIn({ headers }: { headers: Record<string, string> }) {
  return Object.fromEntries(
    [...(headers.ratelimit ?? '').matchAll(/"([^"]+)";a=(\d+)/g)].map(([, name, left]) => [
      name,
      Number(left),
    ]),
  );
}
