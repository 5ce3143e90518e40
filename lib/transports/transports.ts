import { graphql } from './graphql.js';
import { http } from './http.js';
import { rpc } from './rpc.js';
import type { Transport, TransportName } from './transport.js';
import { ws } from './ws.js';

/** By the type of Nest's execution context. */
export const TRANSPORTS: Record<TransportName, Transport> = { http, graphql, ws, rpc };

/** Absent for a kind of context that another library has made up. */
export function transportOf(host: { getType(): string }): Transport | undefined {
  return TRANSPORTS[host.getType() as TransportName];
}
