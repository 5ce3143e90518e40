import { readFileSync } from 'node:fs';
import { availableParallelism, cpus, machine, totalmem, type } from 'node:os';
import type { Results } from './heat.js';
import { type Contender, idOf, type Row } from './row.js';

const PEERS = [
  '@nestjs/core',
  '@nestjs/throttler',
  'rate-limiter-flexible',
  'express-rate-limit',
  'limiter',
];

const cells = (...texts: string[]) => `| ${texts.join(' | ')} |`;

export const tableHead = [
  cells('Row', 'Ours', 'Beside', 'Its figure', 'Ratio', 'Goal', 'Result'),
  cells('---', '---:', '---', '---:', '---:', '---', '---'),
].join('\n');

function quantile(sorted: number[], share: number) {
  const at = (sorted.length - 1) * share;
  const below = sorted[Math.floor(at)];
  return below + (sorted[Math.ceil(at)] - below) * (at % 1);
}

function summarise(contender: Contender, { metric = 'value', baseline }: Row, results: Results) {
  const base = baseline && results.get(idOf(baseline));
  const sorted = results
    .get(idOf(contender))!
    .map((sample, round) => sample[metric] - (base?.[round][metric] ?? 0))
    .sort((a, b) => a - b);
  const spread = (quantile(sorted, 0.75) - quantile(sorted, 0.25)) / 2;
  return { label: contender.label, median: quantile(sorted, 0.5), spread };
}

const digits = (value: number) =>
  value.toFixed(Math.abs(value) < 10 ? 2 : Math.abs(value) < 100 ? 1 : 0);

/** Times are measured in milliseconds. Each scale is its size and its name, largest first. */
const SCALES: Record<Row['unit'], [number, string][]> = {
  rate: [
    [1e6, 'M/s'],
    [1e3, 'k/s'],
    [1, '/s'],
  ],
  time: [
    [1, 'ms'],
    [1e-3, 'µs'],
    [1e-6, 'ns'],
  ],
  bytes: [[1, 'B']],
};

function show(unit: Row['unit'], { median, spread }: { median: number; spread?: number }) {
  const value = unit === 'rate' ? 1000 / median : median;
  const scales = SCALES[unit];
  const [size, name] = scales.find(([least]) => Math.abs(value) >= least) ?? scales[0];
  const figure = digits(value / size);
  if (!spread) return `${figure} ${name}`;
  const margin = unit === 'rate' ? (value * spread) / median : spread;
  return `${figure} ± ${(margin / size).toFixed(figure.split('.')[1]?.length)} ${name}`;
}

type Summary = ReturnType<typeof summarise>;

/** The goal, and whether it was met. */
function judge({ goal, unit }: Row, ours: Summary, peer: Summary | undefined): [string, string] {
  if (!goal) return ['', ''];
  const against = (bound: number, margin: number) =>
    (ours.median <= bound ? 'met' : '**missed**') +
    (Math.abs(ours.median - bound) < ours.spread + margin ? ', within the spread' : '');
  if ('atMost' in goal)
    return [`≤ ${show(unit, { median: goal.atMost })}`, against(goal.atMost, 0)];
  const { median, spread } = peer!;
  const share = unit === 'rate' ? 1 / goal.ratio : goal.ratio;
  return [
    `${unit === 'rate' ? '≥' : '≤'} ${goal.ratio}x`,
    median > 0 ? against(median * share, spread * share) : 'too noisy',
  ];
}

export function rowLine(row: Row, results: Results): string {
  const { name, unit, peers = [] } = row;
  const ours = summarise(row.ours, row, results);
  const best = peers
    .map((peer) => summarise(peer, row, results))
    .sort((a, b) => a.median - b.median)
    .at(0);
  const share = best && best.median > 0 ? ours.median / best.median : NaN;
  const ratio = unit === 'rate' ? 1 / share : share;
  return cells(
    `\`${name}\``,
    show(unit, ours),
    best?.label ?? '',
    best ? show(unit, best) : '',
    Number.isNaN(ratio) ? '' : `${ratio.toFixed(2)}x`,
    ...judge(row, ours, best),
  );
}

export function hardwareLine(servers: string[]): string {
  const packages = PEERS.map(
    (name) =>
      `${name} ${JSON.parse(readFileSync(`node_modules/${name}/package.json`, 'utf8')).version}`,
  );
  const memory = `${Math.round(totalmem() / 2 ** 30)} GB`;
  const hardware = `${availableParallelism()} cores of ${cpus()[0].model.trim()}, ${memory}`;
  const software = [
    `${type()} ${machine()}`,
    `Node ${process.versions.node}`,
    ...servers,
    ...packages,
  ];
  return `Hardware: ${hardware}. Software: ${software.join(', ')}.`;
}
