import { Test } from '@nestjs/testing';
import { AppModule } from './app.module.js';

// Jest and Vitest both run this file, through their globals.
it('admits a request and refuses the next', async () => {
  const module = await Test.createTestingModule({ imports: [AppModule] }).compile();
  const app = module.createNestApplication({ forceCloseConnections: true });
  await app.listen(0, '127.0.0.1');
  try {
    const url = `${await app.getUrl()}/guard`;
    expect((await fetch(url)).status).toBe(200);
    expect((await fetch(url)).status).toBe(429);
  } finally {
    await app.close();
  }
}, 60_000);
