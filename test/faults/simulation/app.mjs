import 'reflect-metadata';
import { appendFileSync } from 'node:fs';
import { Controller, Get, Module, Query, Sse } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { LimiterService, RateLimit, RateLimitModule, TokenCost } from 'nestjs-token-limiter';
import { LlmCost } from 'nestjs-token-limiter/llm';
import OpenAI from 'openai';
import { from, map } from 'rxjs';
import { openStore } from '../../stores/support/clients.mjs';
import { plant } from './planted-bugs.mjs';
import { POLICIES } from './policies.mjs';

/** An app that sells model calls, with default options. It writes each charge down as it is told. */

const { target, providerUrl, ledgerFile, bug } = JSON.parse(process.argv[2]);
if (bug) await plant(bug);

const openai = new OpenAI({ baseURL: providerUrl, apiKey: 'mock' });
const requestFor = ({ call }) => ({
  model: 'mock',
  messages: [{ role: 'user', content: call }],
  max_completion_tokens: 4096,
  stream: true,
  stream_options: { include_usage: true },
});

class Shop {
  async stream(query) {
    return from(await openai.chat.completions.create(requestFor(query))).pipe(
      map((data) => ({ data })),
    );
  }

  /** Its price is known beforehand, so it is a plain charge. */
  async flat(query) {
    await (await openai.chat.completions.create(requestFor(query)).asResponse()).text();
  }
}

const ROUTES = {
  stream: [Sse('stream'), TokenCost(new LlmCost({ request: ({ query }) => requestFor(query) }))],
  flat: [Get('flat'), TokenCost(({ query }) => query.price)],
};
for (const [name, decorators] of Object.entries(ROUTES)) {
  const method = Object.getOwnPropertyDescriptor(Shop.prototype, name);
  Query()(Shop.prototype, name, 0);
  for (const decorate of [...decorators, RateLimit(...Object.keys(POLICIES))])
    decorate(Shop.prototype, name, method);
}
Controller()(Shop);

const { store, ready } = openStore(target);
await ready;
const user = ({ query }) => ({ id: query.customer });
class App {}
Module({
  imports: [RateLimitModule.forRoot({ store, policies: POLICIES, user })],
  controllers: [Shop],
})(App);
const app = await NestFactory.create(App, { logger: false });

const limiter = app.get(LimiterService);
const write = (entry) => appendFileSync(ledgerFile, `${JSON.stringify(entry)}\n`);
limiter.charges$.subscribe(({ id, cost, request: { query } }) =>
  write({ type: 'charge', id, tokens: cost.tokens, call: query.call, customer: query.customer }),
);
limiter.events$.subscribe(({ type, policy, cost, fate }) => write({ type, policy, cost, fate }));

process.on('message', async () => {
  while (!(await limiter.health()).up) await new Promise((resolve) => setTimeout(resolve, 100));
  await app.close();
  process.exit();
});
process.on('disconnect', () => process.exit(1));
await app.listen(0, '127.0.0.1');
process.send(await app.getUrl());
