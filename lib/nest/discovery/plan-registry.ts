import type { ExecutionContext } from '@nestjs/common';
import { metadataOf, unsupported } from '../internals/framework.js';
import type { Plan } from './plan.js';

const METHOD_NAME = 'nestjs-token-limiter:method';

/**
 * The name of the method that Nest is about to call. Tracing libraries hand Nest a wrapper, which
 * has the method's metadata or at least its name.
 */
export function methodNameOf(callback: Function): string {
  return metadataOf<string>(METHOD_NAME, callback) ?? callback.name;
}

/** One app's plans, found by the class and the method in an execution context. */
export class PlanRegistry {
  private readonly byClass = new Map<unknown, Plan[]>();

  /** @param needsResolvers Whether `default` or `always` would miss a GraphQL resolver that is not found. */
  constructor(private needsResolvers: boolean) {}

  noteResolvers(): void {
    this.needsResolvers = false;
  }

  add(plan: Plan): void {
    const { type, callback, method } = plan.handler;
    Reflect.defineMetadata(METHOD_NAME, method, callback);
    this.byClass.set(type, [...(this.byClass.get(type) ?? []), plan]);
  }

  /** Throws if an instance has replaced a limited handler, which would lose its limits. */
  checkInstance(type: unknown, instance: Record<string, Function>): void {
    for (const { handler } of this.byClass.get(type) ?? []) {
      const { method, label, transport } = handler;
      // Nest takes a resolver's method from its prototype.
      if (transport === 'graphql' || !Object.hasOwn(instance, method)) continue;
      if (metadataOf(METHOD_NAME, instance[method]) === method) continue;
      throw new TypeError(
        `The rate limit on ${label} would never run: the instance replaces that method, as with ` +
          'bind() in a constructor, and so drops its decorators. Leave the method as it is',
      );
    }
  }

  find(context: ExecutionContext): Plan | undefined {
    const callback = context.getHandler();
    const transport = context.getType<string>();
    if (this.needsResolvers && transport === 'graphql') throw unsupported('the resolvers');
    const plans = this.byClass.get(context.getClass());
    const plan = plans?.find(
      ({ handler }) => handler.callback === callback && handler.transport === transport,
    );
    if (plan || !plans) return plan;
    const method = methodNameOf(callback);
    return plans.find(
      ({ handler }) => handler.method === method && handler.transport === transport,
    );
  }
}
