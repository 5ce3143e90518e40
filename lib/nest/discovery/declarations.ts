/** What this package's decorators say on one method or class. */
export interface Declarations {
  /** The arguments of every `@RateLimit`. Absent if there is none. */
  policies?: unknown[];
  skips?: boolean;
  /** The argument of every `@TokenCost`. */
  costs?: unknown[];
  /** The argument of every `@WaitForBudget`. */
  waits?: unknown[];
  /** Whether a parameter is `@Reserved()`. */
  reserves?: boolean;
}

const KEY = 'nestjs-token-limiter:declarations';

/**
 * Those of a class, or of a method of a prototype. They are kept by name and not on the function,
 * so they survive another decorator that wraps the method.
 */
function declarationsOf(target: object, method?: string | symbol): Declarations | undefined {
  return Reflect.getOwnMetadata(KEY, target, method as string) as Declarations | undefined;
}

export function declare(
  target: object,
  method: string | symbol | undefined,
  change: (declarations: Declarations) => void,
): void {
  const declarations = declarationsOf(target, method) ?? {};
  change(declarations);
  Reflect.defineMetadata(KEY, declarations, target, method as string);
}

/** The prototype that defines a method, which may be that of a class further up. */
export function ownerOf(type: Function, method: string): object | null {
  let owner = type.prototype as object | null;
  while (owner && !Object.hasOwn(owner, method)) {
    owner = Object.getPrototypeOf(owner) as object | null;
  }
  return owner;
}

/** Those of a method, from the class that defines it. An override starts afresh, as in Nest. */
export function methodDeclarations(type: Function, method: string): Declarations | undefined {
  const owner = ownerOf(type, method);
  return owner ? declarationsOf(owner, decoratedNameOf(owner, method)) : undefined;
}

/** Those of a class and the classes that it extends, nearest first. */
export function classDeclarations(type: Function): Declarations[] {
  const found: Declarations[] = [];
  for (let each: unknown = type; typeof each === 'function'; each = Object.getPrototypeOf(each)) {
    const declarations = declarationsOf(each);
    if (declarations) found.push(declarations);
  }
  return found;
}

/** Whether decorators ask for anything. A `@SkipRateLimit` alone asks for nothing. */
export function asksForLimits(declarations: Declarations | undefined): boolean {
  return !!(
    declarations?.policies ??
    declarations?.costs ??
    declarations?.waits ??
    declarations?.reserves
  );
}

/** Whether the nearest decorators of a handler ask for anything. */
export function isDecorated(type: Function, method: string): boolean {
  return asksForLimits(
    [methodDeclarations(type, method), ...classDeclarations(type)].find(Boolean),
  );
}

/** The description of the symbol under which ts-rest keeps a handler's route. */
const ROUTE_KEY = 'ts-rest-app-route';

/** `routeKey` is set on the methods that ts-rest makes for a handler of several routes. */
function routeOf(callback: unknown): { routeKey: string | null } | undefined {
  if (typeof callback !== 'function') return undefined;
  const key = Reflect.getOwnMetadataKeys(callback).find(
    (each) => typeof each === 'symbol' && each.description === ROUTE_KEY,
  ) as symbol | undefined;
  return key && (Reflect.getOwnMetadata(key, callback) as { routeKey: string | null });
}

/** Such a handler returns a function, which ts-rest's interceptor runs to get the reply. */
export function isTsRestHandler(callback: Function): boolean {
  return routeOf(callback) !== undefined;
}

/**
 * The method that the app's decorators are on. For each route of a multi-handler, ts-rest adds a
 * method named `handler_route`, and those are what Nest calls.
 */
function decoratedNameOf(prototype: object, method: string): string {
  const routeKey = routeOf(Object.getOwnPropertyDescriptor(prototype, method)?.value)?.routeKey;
  const suffix = `_${routeKey}`;
  return routeKey && method.endsWith(suffix) ? method.slice(0, -suffix.length) : method;
}
