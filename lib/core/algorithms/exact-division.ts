/** Below this a product, and its quotient by anything we divide by, is exact in a double. */
const EXACT_BELOW = 2 ** 52;

/** `floor((a * b + add) / divisor)` for whole numbers whose product may pass 2^53. */
export function quotient(a: number, b: number, add: number, divisor: number): number {
  const dividend = a * b + add;
  if (dividend < EXACT_BELOW) return Math.floor(dividend / divisor);
  return Number((BigInt(a) * BigInt(b) + BigInt(add)) / BigInt(divisor));
}

/** What {@link quotient} leaves over. */
export function remainder(a: number, b: number, add: number, divisor: number): number {
  const dividend = a * b + add;
  if (dividend < EXACT_BELOW) return dividend - Math.floor(dividend / divisor) * divisor;
  return Number((BigInt(a) * BigInt(b) + BigInt(add)) % BigInt(divisor));
}
