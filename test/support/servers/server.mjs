import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { chownSync, mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import getPort, { portNumbers } from 'get-port';
import { env } from './programs.mjs';

export const HOST = '127.0.0.1';

/** PostgreSQL and PgBouncer refuse to run as root. */
const NOBODY = 65_534;
export const serverUser = process.getuid?.() === 0 ? { uid: NOBODY, gid: NOBODY } : {};

const running = new Set();
process.on('exit', () => running.forEach((server) => server.signalEnd()));

/** Below the range that outgoing connections use, so a server can come back on its port. */
export function freePort() {
  const from = 20_000 + Math.floor(Math.random() * 12_000);
  return getPort({ host: HOST, port: portNumbers(from, from + 100) });
}

/** A temporary folder that a server may write to. */
export function serverFolder() {
  const folder = mkdtempSync(join(tmpdir(), 'limiter-server-'));
  if (serverUser.uid) chownSync(folder, serverUser.uid, serverUser.gid);
  return folder;
}

/** Asks until the answer is truthy. */
export async function until(what, isSo) {
  const deadline = Date.now() + 45_000;
  while (!(await isSo())) {
    if (Date.now() > deadline) throw new Error(`Gave up waiting until ${what}`);
    await sleep(50);
  }
}

/**
 * Runs one program, and resolves once it prints `ready`.
 *
 * @param crashSignal Ends it at once, without leaving children behind.
 * @param childPids Gives the other processes that must pause with it.
 */
export async function startServer({
  program,
  args,
  folder,
  ready,
  user = {},
  crashSignal = 'SIGKILL',
  childPids = async () => [],
}) {
  let child;
  let frozen = [];
  const server = {
    /** Starts it again after `kill`, on the same port and folder. */
    async start() {
      child = spawn(program, args, { cwd: folder, env, ...user });
      running.add(server);
      await printed(child, ready);
    },
    /** Leaves its connections open and unanswered. */
    async freeze() {
      frozen = [child.pid, ...(await childPids())].filter((pid) => signal(pid, 'SIGSTOP'));
    },
    thaw() {
      for (const pid of frozen.splice(0)) signal(pid, 'SIGCONT');
    },
    signalEnd() {
      child.kill(crashSignal);
      server.thaw();
    },
    /** Ends it as a crash would. */
    async kill() {
      if (!running.delete(server) || child.exitCode !== null) return;
      const exited = once(child, 'exit');
      server.signalEnd();
      await exited;
    },
    /** Ends it and removes its files. */
    async stop() {
      await server.kill();
      rmSync(folder, { recursive: true, force: true });
    },
  };
  await server.start();
  return server;
}

function signal(pid, name) {
  try {
    return process.kill(pid, name);
  } catch (error) {
    if (error.code === 'ESRCH') return false;
    throw error;
  }
}

function printed(child, pattern) {
  return new Promise((resolve, reject) => {
    let output = '';
    const read = (chunk) => {
      output = output.slice(-4000) + chunk;
      if (pattern.test(output)) resolve();
    };
    child.stdout.on('data', read);
    child.stderr.on('data', read);
    child.on('error', reject);
    child.on('close', () => reject(new Error(`${child.spawnfile} ended:\n${output}`)));
  });
}
