import { Socket } from 'node:net';
import { Duplex } from 'node:stream';
import type { INestApplication } from '@nestjs/common';
import { Server } from '@nestjs/microservices';
import { isObservable } from 'rxjs';

/** Ways into a real app that need no port. Destroying what they return is the client leaving. */

export function post(app: INestApplication, route: string, data: object) {
  const connection = Object.assign(
    new Duplex({
      read() {},
      write(chunk, _encoding, done) {
        connection.received += chunk;
        done();
      },
    }),
    { remoteAddress: '127.0.0.1', setTimeout() {}, received: '' },
  );
  app.getHttpServer().emit('connection', connection);
  const body = JSON.stringify(data);
  const headers = `Host: a\r\nContent-Type: application/json\r\nContent-Length: ${body.length}`;
  connection.push(`POST /${route} HTTP/1.1\r\n${headers}\r\n\r\n${body}`);
  return connection;
}

export class InMemoryTransport extends Server {
  /** Its context is like TCP's, with a socket that is never connected. */
  post(pattern: string, data: object) {
    const socket = new Socket();
    const handle = this.getHandlerByPattern(pattern)!;
    void handle(data, { getSocketRef: () => ({ socket }) }).then(
      (reply) => isObservable(reply) && reply.subscribe({ error() {} }),
    );
    return socket;
  }

  listen(onListening: () => void) {
    onListening();
  }
  close() {}
  on() {}
  unwrap(): never {
    throw new Error('It has no server');
  }
}
