import { setTimeout as sleep } from 'node:timers/promises';

/** The bytes that are live on the heap and outside it, where `ArrayBuffer`s are. */
export async function memoryInUse() {
  // Buffers are given back some time after the collection that found them dead.
  gc!();
  await sleep(20);
  gc!();
  const { heapUsed, external } = process.memoryUsage();
  return heapUsed + external;
}
