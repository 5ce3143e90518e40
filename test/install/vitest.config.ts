import { defineConfig } from 'vitest/config';

// The matrix downloads packages and takes minutes, so `npm test` leaves it out.
export default defineConfig({
  test: {
    include: ['test/install/matrix.ts'],
    reporters: ['verbose'],
    maxConcurrency: 2,
    testTimeout: 900_000,
    hookTimeout: 600_000,
  },
});
