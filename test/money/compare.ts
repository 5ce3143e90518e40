import type { ChargeEvent } from 'nestjs-token-limiter';
import { expect, vi } from 'vitest';
import type { Model } from './model.js';
import { POLICIES } from './routes.js';
import { CALLER, type Stage } from './stage.js';

/** Holds all that an app can see against the model. */

/** The stages whose latest command was not waited for. */
const behind = new WeakSet<Stage>();

const sum = (amounts: number[]) => amounts.reduce((total, amount) => total + amount, 0);

/** Has the next comparison take a change in any number of steps. Its sum must still be exact. */
export const allowSteps = (stage: Stage) => void behind.add(stage);

/** @param hurries Lets the next command come while this one's operations are on their way. */
export async function compare(model: Model, stage: Stage, hurries: boolean) {
  if (hurries) behind.add(stage);
  const isInOrder = !behind.has(stage);
  // A process in an outage goes by what it last heard.
  if (model.store.state === 'up') model.quota?.lapse(Date.now());
  model.announce(isInOrder);
  if (hurries) return stage.proceed();
  await stage.settle();
  behind.delete(stage);

  compareEvents(model, stage, isInOrder);
  const { accounts, state } = model.store;
  for (const { spec, lost } of accounts) expect(lostOn(spec.name, stage), 'lost').toBe(lost);
  if (state === 'up') {
    const usage = await stage.resultOf(stage.limiter.usage(POLICIES, CALLER));
    expect(usage, 'usage').toMatchObject(
      accounts.map(({ stored, quota }) =>
        quota ? { used: quota.use + quota.held, held: quota.held } : { used: stored, held: 0 },
      ),
    );
  }
  // The memory store's sweeper has one. A shared store has more of its own.
  if (model.setup.store === 'memory')
    expect(vi.getTimerCount(), 'timers').toBeLessThanOrEqual(model.timers + 1);
}

export async function compareAfterClosing(model: Model, stage: Stage) {
  await compare(model, stage, false);
  if (model.store.state !== 'up') {
    model.pass(1000);
    await stage.pass(1000);
  }
  model.expire();
  model.giveUp();
  model.announce(false);
  await stage.close();
  compareEvents(model, stage, false);

  // One is the memory store's sweeper, or a shared store's watchdog on its way out.
  expect(vi.getTimerCount() - stage.deaths, 'timers').toBeLessThanOrEqual(model.timers + 1);

  // What a store that is down never got has been reported lost.
  const usage = await stage.usageAfterClosing();
  for (const [index, { spec, stored, lost, inDoubt, quota }] of model.store.accounts.entries()) {
    if (spec.unit === 'slots') continue;
    const reported = lostOn(spec.name, stage) - lost - inDoubt;
    const { used, held } = usage[index];
    expect(used - held + reported, `${spec.name} after closing`).toBe(quota?.use ?? stored);
    if (model.store.state === 'up') expect(reported, 'lost in closing').toBe(0);
  }
}

/** @param isInOrder If not, a cost that changed twice may have been told once. */
function compareEvents(model: Model, stage: Stage, isInOrder: boolean) {
  for (const { found, expected } of stage.answers.splice(0)) expect(found, 'extend').toBe(expected);

  const told = stage.charges
    .splice(0)
    .filter((charge) => isNew(charge, stage))
    .map(({ cost, estimated }) => ({ tokens: cost.tokens, estimated }));
  const due = model.charges.splice(0).filter(() => model.setup.subscribes);
  const total = (charges: typeof due) => sum(charges.map(({ tokens }) => tokens));
  const each = (charges: typeof due) =>
    charges
      .filter(({ tokens }) => tokens !== 0)
      .map(({ tokens, estimated }) => (estimated && tokens > 0 ? `about ${tokens}` : `${tokens}`))
      .sort();
  expect(total(told), 'the sum of charges$').toBe(total(due));
  if (isInOrder) expect(each(told), 'charges$').toEqual(each(due));

  const shares = stage.events.flatMap((event) => (event.type === 'alert' ? [event.share] : []));
  expect(shares, 'alerts that are due').toEqual(expect.arrayContaining([...model.alerts.due]));
  expect([...model.alerts.allowed], 'alerts that are allowed').toEqual(
    expect.arrayContaining(shares),
  );
  expect(new Set(shares).size, 'alerts that came twice').toBe(shares.length);
}

/** As a ledger that is keyed by `id` would tell. A repeat must agree with the first. */
function isNew({ id, time, cost }: ChargeEvent, { ledger }: Stage) {
  const first = ledger.get(id);
  if (first) expect({ time, cost }, 'a repeated charge').toEqual(first);
  ledger.set(id, { time, cost });
  return !first;
}

function lostOn(policy: string, { events }: Stage) {
  return sum(
    events.map((each) =>
      each.type === 'correction-lost' && each.policy === policy ? each.cost : 0,
    ),
  );
}
