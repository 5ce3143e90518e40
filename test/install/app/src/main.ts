import { NestFactory } from '@nestjs/core';
import { AppModule } from './app.module.js';

async function main(): Promise<void> {
  const app = await NestFactory.create(AppModule, { logger: ['fatal', 'error'] });
  await app.listen(0, '127.0.0.1');
  process.send?.({ url: await app.getUrl(), node: process.versions.node });
}

void main();
