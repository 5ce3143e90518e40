import {
  BadRequestException,
  Body,
  type CallHandler,
  Controller,
  type ExecutionContext,
  Post,
  UseGuards,
  UseInterceptors,
} from '@nestjs/common';
import { MessagePattern, Payload } from '@nestjs/microservices';
import { RateLimit, type Reservation, Reserved, TokenCost } from 'nestjs-token-limiter';
import { ReplaySubject } from 'rxjs';
import { type Job, type Reading, ROUTES } from './model-request.js';

/** Handlers whose guard, interceptor, pipe and body each wait for a test to say what they do. */

export const POLICIES = ['attempts', 'budget', 'rate', 'slots'];

export interface Run {
  reservation: Reservation | undefined;
  resolve: (result: unknown) => void;
  reject: (error: unknown) => void;
}

/** The strings by which a test works one request. */
export class Strings {
  /** Set once it has reached the app's guard. */
  passGuard?: (user: object | undefined) => void;
  /** Set once it has reached the app's interceptor. */
  next?: CallHandler;
  /** What the interceptor answers. */
  readonly reply = new ReplaySubject();
  pipeRejects = false;
  readonly runs: Run[] = [];

  /** @param later Gives a cost when the test's scheduler says so. */
  constructor(
    readonly job: Job,
    readonly later: (price: () => unknown) => Promise<any>,
  ) {}
}

/** By the `id` in a request's body. */
export const strings = new Map<number, Strings>();

const isHttp = (context: ExecutionContext) => context.getType() === 'http';
const stringsIn = (context: ExecutionContext) =>
  strings.get((isHttp(context) ? context.getArgs()[0].body : context.getArgs()[0]).id)!;

const guard = {
  async canActivate(context: ExecutionContext) {
    const user = await new Promise((resolve) => (stringsIn(context).passGuard = resolve));
    context.getArgs()[isHttp(context) ? 0 : 1].user = user;
    return user !== undefined;
  },
};

const interceptor = {
  intercept(context: ExecutionContext, next: CallHandler) {
    stringsIn(context).next = next;
    return stringsIn(context).reply;
  },
};

const pipe = {
  transform({ id }) {
    if (strings.get(id)!.pipeRejects) throw new BadRequestException();
    return strings.get(id);
  },
};

function priced({ reading }: { reading?: Reading }, { body }) {
  const { job, later } = strings.get(body.id)!;
  const price = () => {
    if (reading === 'fault') throw new Error('Unreadable');
    return reading === 'nothing' ? undefined : reading;
  };
  return job.isSlow ? later(price) : price();
}

const estimate = ({ body }) => strings.get(body.id)!.job.estimate;
const settling = { estimate, actual: priced, actualOnError: priced as any };
const COSTS = {
  flat: estimate,
  guess: { estimate },
  actual: settling,
  reserved: estimate,
  both: settling,
};

function controllerOf(asHandler: (route: string) => MethodDecorator, asBody: ParameterDecorator) {
  @Controller()
  @RateLimit(...POLICIES)
  @UseGuards(guard)
  @UseInterceptors(interceptor)
  class Handlers {}

  for (const route of ROUTES) {
    const value = ({ runs }: Strings, reservation?: Reservation) =>
      new Promise((resolve, reject) => runs.push({ reservation, resolve, reject }));
    const method = { value, writable: true };
    Object.defineProperty(Handlers.prototype, route, method);
    asBody(Handlers.prototype, route, 0);
    if (['reserved', 'both', 'manual'].includes(route)) Reserved()(Handlers.prototype, route, 1);
    if (route !== 'manual') TokenCost(COSTS[route])(Handlers.prototype, route, method);
    asHandler(route)(Handlers.prototype, route, method);
  }
  return Handlers;
}

/** New ones for each app, since a handler that one app has had to follow stays wrapped. */
export const newControllers = () => [
  controllerOf(Post, Body(pipe)),
  controllerOf(MessagePattern, Payload(pipe)),
];
