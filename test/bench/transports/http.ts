import { applyDecorators, Controller, Get } from '@nestjs/common';
import { type App, type Call, rootModule } from './transport.js';
import { httpConnection, listen } from './web.js';

export function serve(app: App, platform: string) {
  @Controller()
  class PingController {
    @Get()
    @applyDecorators(...app.decorators)
    ping() {
      return app.handle();
    }
  }
  return listen(rootModule(app, { controllers: [PingController] }), platform);
}

export async function connect(port: number): Promise<Call> {
  const send = httpConnection(port, '/');
  return async (caller) => {
    const { status, text } = await send(caller);
    if (status !== 200 && status !== 429) throw new Error(`The app answered ${status}: ${text}`);
    return status === 200;
  };
}
