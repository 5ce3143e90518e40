import type { World } from './world.js';

const sum = (lines: { tokens: number }[]) => lines.reduce((all, { tokens }) => all + tokens, 0);

/** Whether some of these amounts add up to a total. */
function addUpTo(amounts: number[], total: number) {
  const sums = new Set([0]);
  for (const amount of amounts) for (const known of Array.from(sums)) sums.add(known + amount);
  return sums.has(total);
}

/**
 * Holds the store, the ledger and the provider's bill against each other, once all is quiet. Gives
 * what is wrong, in words.
 */
export async function audit({ kind, provider: { bill, orders }, auditor, calls, entries }: World) {
  const faults: string[] = [];
  const written = entries();
  const byId = new Map(written.map((entry) => [entry.id, entry]));
  const charges = [...byId.values()].filter(({ type }) => type === 'charge');
  for (const { type, policy, cost, fate } of written) {
    if (type === 'correction-lost' && policy !== 'rate') faults.push(`${cost} was ${fate}`);
  }

  /** The calls that were in flight in a process when it was killed. */
  const cutOff: typeof bill = [];
  for (const [name, { app, status }] of calls) {
    const billed = bill.filter(({ call }) => call === name);
    const charged = charges.filter(({ call }) => call === name);
    if (app.wasKilled && charged.length === 0) cutOff.push(...billed);
    else if (sum(charged) !== sum(billed))
      faults.push(`${name} was charged ${sum(charged)}, for a bill of ${sum(billed)}`);
    if (status !== 200 && status !== 503 && !app.wasKilled) faults.push(`${name} got ${status}`);
  }

  // The store may have taken the settle of a call that was cut off, just before its process died.
  const check = (whose: string, use: number, charged: number, open: typeof bill) => {
    const amounts = open.map(({ tokens }) => tokens);
    if (!addUpTo(amounts, use - charged))
      faults.push(
        `${whose} has used ${use}, for charges of ${charged} and ${amounts.length} cut off`,
      );
  };
  let allUse = 0;
  for (const customer of new Set([...orders.values()].map((order) => order.customer))) {
    const [{ used, held }] = await auditor.usage('balance', customer);
    const own = (line: { customer: string }) => line.customer === customer;
    check(customer, used - held, sum(charges.filter(own)), cutOff.filter(own));
    allUse += used - held;
  }
  const [{ used, held }] = await auditor.usage('total');
  // On a Cluster a settle goes to two nodes, and a process may die between them.
  if (kind === 'Cluster') check('everybody', used - held, sum(charges), cutOff);
  else check('everybody', used - held, allUse, []);
  return { faults, cutOff: cutOff.length, charges: charges.length };
}

/** What is on hold for the customers, and then for everybody. */
export async function heldIn({ provider: { orders }, auditor }: World) {
  const customers = new Set([...orders.values()].map(({ customer }) => customer));
  const usages = await Promise.all([...customers].map((each) => auditor.usage('balance', each)));
  const [{ held }] = await auditor.usage('total');
  return [usages.reduce((all, [usage]) => all + usage.held, 0), held];
}
