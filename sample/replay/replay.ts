import { Controller, Module, Post } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { FastifyAdapter, type NestFastifyApplication } from '@nestjs/platform-fastify';
import {
  type Algorithm,
  LimiterService,
  RateLimit,
  RateLimitModule,
  Reservation,
  Reserved,
  TokenCost,
} from 'nestjs-token-limiter';
import { tokensOf, type TracedRequest } from './trace.js';

export interface Run {
  algorithm: Algorithm;
  budget: number;
  window: string;
  /** What a request is charged when it arrives. */
  estimate: (request: TracedRequest) => number;
  /** How long after that it is settled at its true cost. Without this it never is. */
  settleAfterMs?: (request: TracedRequest) => number;
}

@Controller()
class ReplayController {
  /** The reservation of the latest request that was admitted. */
  latest: Reservation | undefined;

  @Post()
  @RateLimit('budget')
  @TokenCost(({ body }) => body.tokens)
  admit(@Reserved() reservation: Reservation): void {
    this.latest = reservation;
  }
}

@Module({ controllers: [ReplayController] })
class ReplayModule {}

/** Sends a trace through a Nest app whose clock follows the trace. It opens no port. */
export async function replay(
  trace: TracedRequest[],
  { algorithm, budget, window, estimate, settleAfterMs }: Run,
): Promise<{ admitted: TracedRequest[]; windowMs: number }> {
  let now = trace[0].time;
  const limits = RateLimitModule.forRoot({
    policies: { budget: { key: 'global', algorithm, limit: budget, window } },
    clock: () => now,
  });
  const app = await NestFactory.create<NestFastifyApplication>(
    { module: ReplayModule, imports: [limits] },
    new FastifyAdapter(),
    { logger: false, abortOnError: false },
  );
  try {
    await app.init();
    const controller = app.get(ReplayController);
    const [{ windowMs }] = (await app.get(LimiterService).peek('budget')).limits;
    const admitted: TracedRequest[] = [];
    const open = new Map<TracedRequest, Reservation | undefined>();

    for (const { time, request, isArrival } of timeline(trace, settleAfterMs)) {
      now = time;
      if (!isArrival) {
        await open.get(request)?.settle(tokensOf(request));
        open.delete(request);
        continue;
      }
      const payload = { tokens: estimate(request) };
      const { statusCode, body } = await app.inject({ method: 'POST', url: '/', payload });
      if (statusCode === 429) continue;
      if (statusCode !== 201) throw new Error(`The app answered ${statusCode}: ${body}`);
      admitted.push(request);
      if (settleAfterMs) open.set(request, controller.latest);
    }
    return { admitted, windowMs };
  } finally {
    await app.close();
  }
}

interface Moment {
  time: number;
  request: TracedRequest;
  isArrival: boolean;
}

/** The sort is stable, so in one millisecond an earlier request settles before a later arrives. */
function timeline(trace: TracedRequest[], settleAfterMs: Run['settleAfterMs']): Moment[] {
  const moments = trace.flatMap((request) => {
    const arrival = { time: request.time, request, isArrival: true };
    if (!settleAfterMs) return [arrival];
    return [arrival, { time: request.time + settleAfterMs(request), request, isArrival: false }];
  });
  return moments.sort((first, second) => first.time - second.time);
}
