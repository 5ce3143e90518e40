import { type ExecutionContext, UseGuards } from '@nestjs/common';
import { ThrottlerGuard, ThrottlerModule } from '@nestjs/throttler';
import { budgetOf, type Guarding, isKeyedByPayload, type Serving, windowsOf } from './app.js';
import { guarding as bare } from './none.js';

/** Beyond HTTP it needs a subclass. These do the least that works, and set no headers. */
class GraphqlGuard extends ThrottlerGuard {
  override getRequestResponse(context: ExecutionContext) {
    const { req, reply } = context.getArgByIndex(2);
    return { req: req ?? reply.request, res: {} };
  }
}

class MessageGuard extends ThrottlerGuard {
  override getRequestResponse(context: ExecutionContext) {
    return { req: context.getArgByIndex(context.getType() === 'ws' ? 1 : 0), res: {} };
  }
}

const GUARDS = {
  http: ThrottlerGuard,
  graphql: GraphqlGuard,
  websocket: MessageGuard,
  microservice: MessageGuard,
};

export function guarding(setup: Serving): Guarding {
  const { scenario, transport } = setup;
  const { limit, windowMs } = budgetOf(setup);
  const byPlan = (context: ExecutionContext) =>
    context.getArgByIndex(0).headers['x-plan'] ? Infinity : limit;
  const module = ThrottlerModule.forRoot({
    throttlers: windowsOf(setup).map((times) => ({
      name: times === 1 ? 'default' : `w${times}`,
      limit: scenario === 'function-policy' ? byPlan : limit,
      ttl: windowMs * times,
    })),
    setHeaders: transport === 'http',
    ...(scenario === 'late-limit' && { getTracker: ({ user }) => user.id }),
    ...(isKeyedByPayload(setup) && { getTracker: ({ caller }) => caller }),
  });
  return {
    imports: [module],
    decorators: [...bare(setup).decorators, UseGuards(GUARDS[transport])],
  };
}
