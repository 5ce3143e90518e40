import type { Algorithm } from 'nestjs-token-limiter';
import { totalTokens, worstOverdraft, worstWindow } from './audit.js';
import { replay, type Run } from './replay.js';
import { tokensOf, type TracedRequest } from './trace.js';

export interface ReportOptions {
  budget: number;
  window: string;
  /** The output tokens that are reserved on top of each prompt. */
  reserve: number;
  msPerToken: number;
}

const ALGORITHMS: Algorithm[] = ['fixed-window', 'sliding-window', 'token-bucket'];
const HEADINGS = [
  'Algorithm',
  'Requests',
  'Tokens',
  'Of exact',
  'Worst window',
  'Of budget',
  'Overdraft',
];

const count = (value: number): string => value.toLocaleString('en-US');
const share = (part: number, whole: number): string =>
  whole === 0 ? '-' : `${((100 * part) / whole).toFixed(1)}%`;
const row = ([name, ...cells]: string[]): string =>
  [name.padEnd(14), ...cells.map((cell) => cell.padStart(12))].join(' ');

/** A table for each way of charging, with a row for each algorithm. */
export async function report(trace: TracedRequest[], options: ReportOptions): Promise<string> {
  const { budget, window, reserve, msPerToken } = options;
  const estimate = ({ prompt }: TracedRequest): number => prompt + reserve;
  const ways: [string, Pick<Run, 'estimate' | 'settleAfterMs'>][] = [
    ['Exact: the true cost is known up front', { estimate: tokensOf }],
    [`Worst case: the prompt plus ${count(reserve)}, never settled`, { estimate }],
    [
      `Reserve and settle: the same, settled after ${msPerToken} ms per generated token`,
      { estimate, settleAfterMs: ({ generated }) => generated * msPerToken },
    ],
  ];

  const offered = `${count(trace.length)} requests for ${count(totalTokens(trace))} tokens`;
  const lines = [`${offered}, against ${count(budget)} tokens per ${window}`];
  const exact: Partial<Record<Algorithm, number>> = {};
  for (const [title, charging] of ways) {
    lines.push('', title, row(HEADINGS));
    for (const algorithm of ALGORITHMS) {
      const { admitted, windowMs } = await replay(trace, {
        algorithm,
        budget,
        window,
        ...charging,
      });
      const tokens = totalTokens(admitted);
      const worst = worstWindow(admitted, windowMs);
      lines.push(
        row([
          algorithm,
          count(admitted.length),
          count(tokens),
          share(tokens, (exact[algorithm] ??= tokens)),
          count(worst),
          share(worst, budget),
          algorithm === 'token-bucket' ? count(worstOverdraft(admitted, budget, windowMs)) : '-',
        ]),
      );
    }
  }
  return lines.join('\n');
}
