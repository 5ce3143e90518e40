import { type Info, parse } from 'csv-parse/sync';
import { readWholeNumber } from '../command-line.js';

export interface TracedRequest {
  /** In whole milliseconds. */
  time: number;
  prompt: number;
  generated: number;
}

export const tokensOf = ({ prompt, generated }: TracedRequest): number => prompt + generated;

const COLUMNS = ['TIMESTAMP', 'ContextTokens', 'GeneratedTokens'];
const MOST_TOKENS = 1e9;
const TIMESTAMP = /^(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(?:\.(\d+))?(Z|[+-]\d\d:\d\d)?$/;

/** Reads a CSV file of requests in order of time. Its errors name the line. */
export function readTrace(file: Buffer | string): TracedRequest[] {
  const [header, ...rows] = parse(file, {
    bom: true,
    delimiter: [',', ';', '\t'],
    record_delimiter: ['\r\n', '\n', '\r'],
    info: true,
    trim: true,
    relax_column_count: true,
    skip_records_with_empty_values: true,
  }) as unknown as { record: string[]; info: Info }[];
  if (!header) throw new Error('The trace is empty');

  const names = header.record.map((name) => name.trim().toLowerCase());
  const columns = COLUMNS.map((column) => {
    const index = names.indexOf(column.toLowerCase());
    if (index >= 0 && index === names.lastIndexOf(column.toLowerCase())) return index;
    throw new Error(
      `Line ${header.info.lines}: the header must have one column named ${column}, as in ${COLUMNS.join()}`,
    );
  });
  if (rows.length === 0) throw new Error('The trace has a header but no requests');

  let latest = -Infinity;
  return rows.map(({ record, info }) => {
    const line = `Line ${info.lines}`;
    if (record.length !== names.length) {
      throw new Error(`${line}: it has ${record.length} fields, and the header ${names.length}`);
    }
    const [timestamp, prompt, generated] = columns.map((index) => record[index].trim());
    const time = readTime(timestamp, `${line}: ${COLUMNS[0]}`);
    if (time < latest) throw new Error(`${line}: it is earlier than the row before. Sort by time`);
    latest = time;
    return {
      time,
      prompt: readWholeNumber(prompt, `${line}: ${COLUMNS[1]}`, 0, MOST_TOKENS),
      generated: readWholeNumber(generated, `${line}: ${COLUMNS[2]}`, 0, MOST_TOKENS),
    };
  });
}

/** Only ISO 8601, since 01/02/2024 is two different days. With no offset, a time is in UTC. */
function readTime(text: string, subject: string): number {
  const [, day, clock, fraction = '', offset = 'Z'] = TIMESTAMP.exec(text) ?? [];
  const time = Date.parse(`${day}T${clock}.${fraction.padEnd(3, '0').slice(0, 3)}${offset}`);
  // Date.parse takes 30 February for a day in March.
  if (day && time >= 0 && new Date(day).toISOString().startsWith(day)) return time;
  throw new Error(
    `${subject} must be a time like 2024-01-31 18:17:03.979, not ${JSON.stringify(text)}`,
  );
}
