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
  /** Nearly always one plan, but a method can be inherited, or serve two transports. */
  private readonly byCallback = new Map<Function, Plan[]>();

  /** @param needsResolvers Whether `default` or `always` would miss a GraphQL resolver that is not found. */
  constructor(private needsResolvers: boolean) {}

  noteResolvers(): void {
    this.needsResolvers = false;
  }

  add(plan: Plan): void {
    const { type, callback, method } = plan.handler;
    Reflect.defineMetadata(METHOD_NAME, method, callback);
    this.byClass.set(type, [...(this.byClass.get(type) ?? []), plan]);
    this.byCallback.set(callback, [...(this.byCallback.get(callback) ?? []), plan]);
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
    const type = context.getClass();
    const callback = context.getHandler();
    const transport = context.getType();
    const plans = this.byCallback.get(callback);
    if (plans) {
      return plans.find(({ handler }) => handler.type === type && handler.transport === transport);
    }
    const siblings = this.byClass.get(type);
    if (this.needsResolvers && transport === ('graphql' as string))
      throw unsupported('the resolvers');
    if (!siblings) return undefined;
    const method = methodNameOf(callback);
    return siblings.find(
      ({ handler }) => handler.method === method && handler.transport === transport,
    );
  }
}
