import { type ChildProcess, fork } from 'node:child_process';
import { once } from 'node:events';
import type { Contender, Sample } from './row.js';

const PROFILES = 'build/profiles';

/** A contender's process, as the main process sees it. */
export class Runner {
  readonly ready: Promise<unknown>;
  private readonly child: ChildProcess;
  private readonly exited: Promise<unknown>;

  constructor(
    readonly contender: Contender,
    isProfiled: boolean,
  ) {
    const execArgv = ['--expose-gc'];
    if (isProfiled) {
      const name = [contender.method, ...Object.values(contender.setup)].join('_');
      execArgv.push(
        '--cpu-prof',
        `--cpu-prof-dir=${PROFILES}`,
        `--cpu-prof-name=${name}.cpuprofile`,
      );
      console.log(`${contender.label}: ${PROFILES}/${name}.cpuprofile`);
    }
    this.child = fork(new URL('worker.js', import.meta.url), [JSON.stringify(contender)], {
      execArgv,
      env: { ...process.env, NODE_ENV: 'production' },
    });
    this.exited = once(this.child, 'exit');
    this.ready = this.answer();
  }

  /** Has it run one round. */
  ask(): Promise<Sample> {
    this.child.send('round', () => {});
    return this.answer();
  }

  async stop() {
    if (this.child.connected) this.child.disconnect();
    await this.exited;
  }

  private async answer(): Promise<Sample> {
    const message = once(this.child, 'message').then(([sample]) => sample as Sample);
    const sample = await Promise.race([message, this.exited.then(() => undefined)]);
    if (!sample) throw new Error(`The process of "${this.contender.label}" ended early`);
    return sample;
  }
}
