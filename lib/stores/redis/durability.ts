import type { Connection } from './connection.js';

/** Gives what the server says of its memory, or nothing if it or the ACL does not allow `INFO`. */
const MEMORY_SCRIPT = /* lua */ `
local info = redis.pcall('INFO', 'memory')
return { type(info) == 'string' and info or '' }`;

const OR_ELSE = 'or accept the loss with new RedisStore(client, { allowDataLoss: true })';

const MISSES_FAILOVERS =
  'RedisStore cannot keep a quota on this Sentinel client, which would go on writing to the old ' +
  `master after a planned failover. Give the client failoverDetector: true, ${OR_ELSE}.`;

/** Finds out whether a client or its servers are set up to forget, which would hand quotas out again. */
export class Durability {
  /** What is wrong, with the fix. */
  obstacle: string | undefined;

  /** By node. A promise while it is being asked. */
  private readonly asked = new Map<string, Promise<void> | undefined>();

  constructor(
    { missesFailovers }: Connection,
    private readonly prefix: string,
  ) {
    this.obstacle = missesFailovers ? MISSES_FAILOVERS : undefined;
  }

  /** Asks the node that has a tag, unless it has answered before. It never rejects. */
  inspect(connection: Connection, node: string, tag: string): Promise<void> | undefined {
    const { asked } = this;
    if (asked.has(node)) return asked.get(node);
    const asking = connection.run('eval', MEMORY_SCRIPT, [`${this.prefix}{${tag}}trial`], []).then(
      ([info]) => {
        this.obstacle ??= evictionIn(String(info), node);
        asked.set(node, undefined);
      },
      () => void asked.delete(node),
    );
    asked.set(node, asking);
    return asking;
  }
}

function evictionIn(info: string, node: string): string | undefined {
  const hasBound = /^maxmemory:[1-9]/m.test(info);
  const policy = /^maxmemory_policy:([\w-]+)/m.exec(info)?.[1] ?? 'noeviction';
  if (!hasBound || policy === 'noeviction') return undefined;
  return (
    `${node} has maxmemory with the policy ${policy}, and would forget what customers have used ` +
    `of a quota when it is full. Set maxmemory-policy to noeviction and restart the app, ${OR_ELSE}.`
  );
}
