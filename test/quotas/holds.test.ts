import { CustomStore, MemoryStore } from 'nestjs-token-limiter';
import { describe } from 'vitest';
import { holdsContract } from '../stores/support/holds-contract.js';
import { MapBackend } from '../stores/support/map-backend.js';

// stores/contract.test.ts runs the same contract on the servers.

describe('in memory', () => {
  holdsContract(async () => ({ store: new MemoryStore() }));
});

describe('on a custom backend', () => {
  holdsContract(async () => ({ store: new CustomStore(new MapBackend()) }));
});
