import { Logger } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { GatewayModule } from './gateway.module.js';
import { readSettings } from './settings.js';

const settings = readSettings(process.env);
const app = await NestFactory.create(GatewayModule.register(settings));
app.enableShutdownHooks();
await app.listen(settings.port, settings.host);

const model = settings.upstream ? 'the upstream server' : 'the built-in fake model';
Logger.log(`Listening on ${await app.getUrl()}, answering from ${model}`, 'Gateway');
