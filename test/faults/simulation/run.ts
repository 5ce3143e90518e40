import { setTimeout as sleep } from 'node:timers/promises';
import type { Backend } from '../../stores/support/backends.js';
import { seededRandom } from '../../support/model.js';
import { type Route, routeTo } from '../link-faults.js';
import type { Order } from './provider.js';
import { type App, startWorld, type World } from './world.js';

/** `SIMULATION_SEED=7` makes other choices. */
const SEED = Number(process.env.SIMULATION_SEED ?? 1);

const CLIENTS_PER_APP = 3;
const LONGEST_LEASE_MS = 60_000;

/** Customers move on as the run goes, so that a fault on one cannot hide another. */
const CALLS_PER_CUSTOMER = 8;

/** One run: traffic and faults go on until it is over. Each actor has a seed of its own. */
class Run {
  isOver = false;
  private actors = 0;

  constructor(
    readonly world: World,
    private readonly backend: Backend,
  ) {}

  newRandom() {
    return seededRandom(SEED * 7919 + ++this.actors * 104_729);
  }

  /** A process that is to be killed sells only streams, since a flat price is paid before the work. */
  async serve(app: App, isDoomed = false) {
    const client = async () => {
      const random = this.newRandom();
      while (!this.isOver && !app.wasKilled) {
        const customer = `customer-${Math.floor(this.world.calls.size / CALLS_PER_CUSTOMER)}`;
        const order = {
          customer,
          input: 1 + random(900),
          output: 1 + random(5000),
          ms: random(300),
        };
        await app.call(isDoomed || random(3) > 0 ? 'stream' : 'flat', order);
        await sleep(random(200));
      }
    };
    await Promise.all(Array.from({ length: CLIENTS_PER_APP }, client));
  }

  /** The last fault for SQLite needs the app's own connection. */
  async breakLink({ faults }: Route) {
    const random = this.newRandom();
    const usable = this.backend.kind === 'SQLite' ? faults.slice(0, 1) : faults;
    for (let round = random(9); !this.isOver; round++) {
      await sleep(1000 + random(1500));
      const end = await usable[round % usable.length](undefined);
      await sleep(random(25) === 0 ? 6000 : 200 + random(1000));
      end();
    }
  }

  async stallStore() {
    const { server } = this.backend;
    const random = this.newRandom();
    while (server.freeze && !this.isOver) {
      await sleep(3000 + random(4000));
      await server.freeze();
      await sleep(700 + random(600));
      server.thaw();
    }
  }

  /** Each process dies in mid-stream. The last one lives on. */
  async crash(first: App, route: Route) {
    const random = this.newRandom();
    let app = first;
    for (const signal of ['SIGKILL', 'SIGTERM', 'SIGKILL'] as const) {
      const serving = this.serve(app, true);
      await sleep(800 + random(800));
      // This one takes longer than the process has left.
      const order = { customer: `cut-off-${this.actors}`, input: 50, output: 70, ms: 60_000 };
      const { ended } = await this.startStream(app, order);
      await Promise.all([app.kill(signal), serving, ended]);
      app = await this.world.startApp(route.target);
    }
    return app;
  }

  /** Stops a process in mid-stream for longer than any lease. */
  async stall(app: App) {
    const order = { customer: 'stalled', input: 50, output: 70, ms: 2000 };
    const { ended } = await this.startStream(app, order);
    app.stop();
    await sleep(LONGEST_LEASE_MS + 1000);
    app.resume();
    await ended;
  }

  /** Resolves once the provider has billed the order. An outage may turn it away, so it asks again. */
  private async startStream(app: App, order: Order) {
    const { bill } = this.world.provider;
    let ended = app.call('stream', order);
    while (!bill.some(({ customer }) => customer === order.customer)) {
      const status = await Promise.race([ended, sleep(20)]);
      if (status === 503) ended = sleep(100).then(() => app.call('stream', order));
      else if (status !== undefined) break;
    }
    return { ended };
  }
}

/** Three apps: one keeps being killed, one is stopped for a minute, and all have their links broken. */
export async function simulate(backend: Backend) {
  const world = await startWorld(backend);
  const routes = await Promise.all([0, 1, 2].map(() => routeTo(backend, world.where)));
  const [doomed, stalled, steady] = await Promise.all(
    routes.map(({ target }) => world.startApp(target)),
  );
  const run = new Run(world, backend);
  const work = [
    run.serve(stalled),
    run.serve(steady),
    run.stallStore(),
    ...routes.map((route) => run.breakLink(route)),
  ];
  const stalling = sleep(4000).then(() => run.stall(stalled));
  const survivor = await run.crash(doomed, routes[0]);
  const lapsedAt = performance.now() + LONGEST_LEASE_MS;
  work.push(run.serve(survivor));
  await stalling;
  await sleep(Math.max(lapsedAt - performance.now(), 4000));
  run.isOver = true;
  await Promise.all(work);
  const exitCodes = await Promise.all([survivor, stalled, steady].map((app) => app.close()));
  return { world, exitCodes };
}

/** One app with a bug, whose link is broken in each way again and again. Gives what ends that. */
export async function simulateWith(bug: string, backend: Backend) {
  const world = await startWorld(backend);
  const route = await routeTo(backend, world.where);
  const app = await world.startApp(route.target, bug);
  const run = new Run(world, backend);
  const work = [run.serve(app), run.serve(app), run.serve(app), run.breakLink(route)];
  const end = async () => {
    run.isOver = true;
    await Promise.all(work);
    await app.close();
  };
  return { world, end };
}
