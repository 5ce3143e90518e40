import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { json } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { onTestFinished } from 'vitest';

export interface Order {
  customer: string;
  input: number;
  output: number;
  /** How long its stream takes. */
  ms: number;
}

/** A model on loopback that bills each call as it starts, whether or not anybody reads it. */
export async function startProvider() {
  /** By the name of a call, which is its prompt. */
  const orders = new Map<string, Order>();
  const bill: { call: string; customer: string; tokens: number }[] = [];

  const server = createServer(async (request, response) => {
    const body: any = await json(request).catch(() => {});
    if (!body) return;
    const call = body.messages[0].content;
    const { customer, input, output, ms } = orders.get(call)!;
    bill.push({ call, customer, tokens: input + output });
    const send = (fields: object) =>
      response.write(
        `data: ${JSON.stringify({ id: call, object: 'chat.completion.chunk', ...fields })}\n\n`,
      );
    response.writeHead(200, { 'content-type': 'text/event-stream', connection: 'close' });
    for (const finish_reason of [null, 'stop']) {
      send({ choices: [{ index: 0, delta: { content: 'word' }, finish_reason }] });
      await sleep(ms / 2, undefined, { ref: false });
    }
    send({ choices: [], usage: { prompt_tokens: input, completion_tokens: output } });
    response.end('data: [DONE]\n\n');
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => {
    server.close();
    server.closeAllConnections();
  });
  return { url: `http://127.0.0.1:${(server.address() as AddressInfo).port}`, orders, bill };
}
