import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import OpenAI from 'openai';
import { beforeAll, expect, it, onTestFinished } from 'vitest';
import { chat, FREE } from './gateway.js';

/** What the package's scripts run, compiled by `nest build` against the built package. */

const node = (args: string[], env = {}) =>
  promisify(execFile)(process.execPath, args, { env: { ...process.env, ...env } });

beforeAll(() => node(['node_modules/@nestjs/cli/bin/nest.js', 'build']), 180_000);

it('starts the gateway on loopback with no settings but a port', async () => {
  const child = spawn(process.execPath, ['build/sample/main.js'], { env: { PORT: '0' } });
  const exited = once(child, 'exit');
  onTestFinished(() => void child.kill('SIGKILL'));
  let output = '';
  child.stdout.on('data', (data) => (output += data));
  await expect.poll(() => output, { timeout: 45_000 }).toContain('fake model');

  const baseURL = `${/http:\/\/127\.0\.0\.1:\d+/.exec(output)![0]}/v1`;
  const { choices } = await new OpenAI({ baseURL, apiKey: FREE.apiKey }).chat.completions.create(
    chat('hello'),
  );
  expect(choices[0].message.content).toBe('The fake model heard: hello');
  child.kill();
  await exited;
});

async function replayOf(rows: string[], flags: string) {
  const folder = await mkdtemp(join(tmpdir(), 'replay-'));
  onTestFinished(() => rm(folder, { recursive: true }));
  const lines = ['TIMESTAMP,ContextTokens,GeneratedTokens', ...rows];
  await writeFile(join(folder, 'trace.csv'), lines.join('\n'));
  const args = ['build/sample/replay/main.js', 'trace.csv', ...flags.split(' ')];
  return node(args, { INIT_CWD: folder });
}

it('replays a file named from where the command was typed', async () => {
  const rows = ['00,45,5', '05,55,5', '08,35,5', '20,25,5'].map((row) => `2024-01-01 00:00:${row}`);
  const { stdout } = await replayOf(rows, '--budget 100 --window 10s --reserve 20');
  expect(stdout.match(/^sliding-window.*/gm)?.map((row) => row.split(/ +/).slice(1, 5))).toEqual([
    ['3', '120', '100.0%', '90'],
    ['2', '80', '66.7%', '50'],
    ['2', '80', '66.7%', '50'],
  ]);
});

it.each([
  ['2024-01-01 00:00:00,x,1', '--window 1m', 'Line 2: ContextTokens'],
  ['2024-01-01 00:00:00,1,1', '--window 60', 'window'],
  ['2024-01-01 00:00:00,1,1', '--budget 300,000', '--budget must be a whole number'],
])('fails a replay of %s with %s', async (row, flags, message) => {
  await expect(replayOf([row], flags)).rejects.toMatchObject({
    code: 1,
    stdout: '',
    stderr: expect.stringContaining(message),
  });
});

it('soaks the gateway with aborts, and finds a flat heap and no slot left held', async () => {
  const { stdout } = await node(['build/sample/soak/main.js', '--seconds', '5']);
  expect(stdout).toMatch(/, [1-9]\d* slots held/);
  expect(stdout).toContain('abort of a stream: aborted by us');
  expect(stdout).toContain('stream that extends: 200, cut off');
  expect(stdout).toContain('Slots left held: 0\nThe soak passed');
});
