import { once } from 'node:events';
import { applyDecorators } from '@nestjs/common';
import { IoAdapter } from '@nestjs/platform-socket.io';
import { WsAdapter } from '@nestjs/platform-ws';
import { SubscribeMessage, WebSocketGateway } from '@nestjs/websockets';
import { io } from 'socket.io-client';
import { WebSocket } from 'ws';
import { type App, type Call, HOST, rootModule } from './transport.js';
import { listen } from './web.js';

export function serve(app: App, variant: string) {
  @WebSocketGateway()
  class PingGateway {
    @SubscribeMessage('ask')
    @applyDecorators(...app.decorators)
    ping() {
      return { event: 'answer', data: app.handle() };
    }
  }
  const Adapter = variant === 'ws' ? WsAdapter : IoAdapter;
  return listen(rootModule(app, { providers: [PingGateway] }), 'express', (nest) =>
    nest.useWebSocketAdapter(new Adapter(nest)),
  );
}

export async function connect(port: number, variant: string): Promise<Call> {
  const url = `ws://${HOST}:${port}`;
  let onEvent: (event: string) => void;
  let send: (caller: string) => void;
  if (variant === 'ws') {
    const socket = new WebSocket(url);
    await once(socket, 'open');
    socket.on('message', (message: Buffer) => onEvent(JSON.parse(message.toString()).event));
    socket.on('close', () => onEvent?.('closed'));
    send = (caller) => socket.send(JSON.stringify({ event: 'ask', data: { caller } }));
  } else {
    const socket = io(url, { transports: ['websocket'], forceNew: true, reconnection: false });
    socket.onAny((event) => onEvent(event));
    socket.on('disconnect', () => onEvent?.('closed'));
    send = (caller) => socket.emit('ask', { caller });
  }
  return (caller) =>
    new Promise((resolve) => {
      onEvent = (event) => resolve(event === 'answer');
      send(caller);
    });
}
