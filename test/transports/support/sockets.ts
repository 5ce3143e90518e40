import { once } from 'node:events';
import { IoAdapter } from '@nestjs/platform-socket.io';
import { WsAdapter } from '@nestjs/platform-ws';
import { io } from 'socket.io-client';
import { onTestFinished } from 'vitest';
import { WebSocket } from 'ws';
import { type AppSetup, startApp } from '../../support/app.js';

export const LIBRARIES = ['socket.io', 'ws'] as const;
export type Library = (typeof LIBRARIES)[number];

type Receive = (event: string, data: unknown) => void;

const CLIENTS = {
  'socket.io'(url: string, extraHeaders: Record<string, string>, receive: Receive) {
    const options = { transports: ['websocket'], forceNew: true, reconnection: false };
    const socket = io(url, { ...options, extraHeaders }).onAny(receive);
    return {
      opened: new Promise<void>((resolve) => socket.once('connect', resolve)),
      emit: (event: string, data: unknown) => void socket.emit(event, data),
      close: () => void socket.close(),
    };
  },
  ws(url: string, headers: Record<string, string>, receive: Receive) {
    const socket = new WebSocket(url, { headers }).on('message', (text: Buffer) => {
      const { event, data } = JSON.parse(text.toString());
      receive(event, data);
    });
    return {
      opened: once(socket, 'open'),
      emit: (event: string, data: unknown) => socket.send(JSON.stringify({ event, data })),
      close: () => socket.terminate(),
    };
  },
};

/** An app whose gateways use one of the two libraries. */
export async function startSockets(library: Library, setup: AppSetup) {
  const started = await startApp({
    ...setup,
    configure(app) {
      app.useWebSocketAdapter(library === 'ws' ? new WsAdapter(app) : new IoAdapter(app));
      return setup.configure?.(app);
    },
  });

  const connect = async ({ headers = {}, path = '' } = {}) => {
    const received: { event: string; data: any }[] = [];
    const waiting: ((message: (typeof received)[number]) => void)[] = [];
    const url = `ws://127.0.0.1:${started.port}${path}`;
    const { opened, emit, close } = CLIENTS[library](url, headers, (event, data) => {
      received.push({ event, data });
      waiting.shift()?.({ event, data });
    });
    onTestFinished(close);
    await opened;
    /** Sends a message, and gives the next one that comes back. */
    const ask = (event: string, data?: unknown) =>
      new Promise<(typeof received)[number]>((resolve) => {
        waiting.push(resolve);
        emit(event, data);
      });
    return { received, emit, ask, close };
  };
  return { ...started, connect };
}
