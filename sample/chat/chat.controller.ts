import { Body, Controller, HttpCode, Post, Res, UseGuards } from '@nestjs/common';
import type { Response } from 'express';
import { RateLimit, Reservation, Reserved, TokenCost } from 'nestjs-token-limiter';
import { ApiKeyGuard } from '../auth/api-key.guard.js';
import { Model, ModelRefusedException } from '../models/model.js';
import { costOf } from '../plans.js';
import { type ChatRequest, readChatRequest } from './chat-request.js';
import { estimate, metered, settle } from './meter.js';

@Controller('v1')
export class ChatController {
  constructor(private readonly model: Model) {}

  @Post('chat/completions')
  @HttpCode(200)
  @UseGuards(ApiKeyGuard)
  @RateLimit('plan')
  // Guards run before pipes, so the estimate checks the body for itself.
  @TokenCost(({ body }) => estimate(readChatRequest(body)))
  async chat(
    @Body({ transform: readChatRequest }) request: ChatRequest,
    @Reserved() reservation: Reservation,
    @Res() response: Response,
  ): Promise<void> {
    // Nobody has asked the model yet, so a client that has left already owes no tokens.
    if (response.destroyed) return reservation.settle(costOf(0, 0));
    const hangUp = new AbortController();
    response.once('close', () => hangUp.abort());

    try {
      if (request.stream) return await this.stream(request, reservation, response, hangUp.signal);
      const completion = await this.model.complete(request, hangUp.signal);
      await settle(reservation, completion.usage);
      response.json(completion);
    } catch (error) {
      // Unlike cancel(), this leaves the request itself counted.
      if (error instanceof ModelRefusedException) await reservation.settle(costOf(0, 0));
      throw error;
    }
  }

  private async stream(
    request: ChatRequest,
    reservation: Reservation,
    response: Response,
    signal: AbortSignal,
  ): Promise<void> {
    const chunks = await this.model.stream(request, signal);
    response.writeHead(200, { 'content-type': 'text/event-stream', 'cache-control': 'no-cache' });
    // This does not wait for a slow client: what the model has made has to be counted at once.
    for await (const chunk of metered(chunks, request, reservation)) {
      const isWanted = chunk.choices.length > 0 || request.stream_options?.include_usage;
      if (isWanted) response.write(`data: ${JSON.stringify(chunk)}\n\n`);
    }
    response.end('data: [DONE]\n\n');
  }
}
