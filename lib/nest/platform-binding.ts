import type { OnApplicationBootstrap } from '@nestjs/common';
import type { DiscoveryService, HttpAdapterHost } from '@nestjs/core';
import { show } from '../core/bounds.js';
import { rememberReply } from '../transports/graphql.js';
import {
  type ExpressApp,
  type FastifyApp,
  gateExpress,
  gateFastify,
} from '../transports/platforms.js';
import { graphqlOptionsIn } from './internals/framework.js';
import type { Runtime } from './runtime.js';

/** Adds to Express or Fastify what the app's options need there. Most apps need nothing. */
export class PlatformBinding implements OnApplicationBootstrap {
  private isBound = false;

  constructor(
    private readonly runtime: Runtime,
    private readonly host: HttpAdapterHost,
    private readonly discovery: DiscoveryService,
  ) {}

  /** By now the app and its modules have added their middleware, and no request has come. */
  onApplicationBootstrap(): void {
    const { beforeRouting, headers, enabled } = this.runtime;
    const adapter = this.host.httpAdapter;
    // A hybrid app's microservice may run the hook a second time.
    if (!adapter || !enabled || this.isBound) return;
    this.isBound = true;
    const platform = adapter.getType();
    if (platform === 'fastify') {
      const app = adapter.getInstance<FastifyApp>();
      if (beforeRouting) gateFastify(app, beforeRouting.gate);
      const servesGraphql = graphqlOptionsIn(this.discovery.getProviders()).length > 0;
      // Mercurius, which is what decorates the app, gives resolvers the reply.
      if (headers.isOn && servesGraphql && !app.hasDecorator('graphql'))
        app.addHook('onRequest', rememberReply);
    } else if (beforeRouting) {
      if (platform !== 'express') {
        throw new TypeError(
          `The beforeRouting option needs Express or Fastify, but the app is on ${show(platform)}. Use always`,
        );
      }
      gateExpress(adapter.getInstance<ExpressApp>(), beforeRouting.gate);
    }
  }
}
