import { hash } from 'node:crypto';

/** A string in one piece, as a parser gives it. One joined from parts is a tree to V8. */
const flat = (text: string) => Buffer.from(text).toString();

const hex = (value: number) => (value & 0xffff).toString(16);

/** Each kind gives a different key for each index below 2^24, and a new string for each call. */
export const KEYS = {
  ipv4: (index: number) =>
    flat(
      `${100 + (index & 63)}.${(index >> 6) & 255}.${(index >> 14) & 255}.${100 + (index >> 22)}`,
    ),
  /** Each in a /48 of its own, so that no limiter groups two of them. */
  ipv6: (index: number) =>
    flat(`2a02:${hex(0x1000 + (index >> 12))}:${hex(index & 0xfff)}:4b00:9d3c:71ff:fe52:8e1a`),
  'user-id': (index: number) =>
    flat(hash('md5', String(index)).replace(/^(.{8})(.{4})(.{4})(.{4})/, '$1-$2-$3-$4-')),
  'api-key': (index: number) => flat(`sk-live-${hash('sha512', String(index))}`),
};

export type KeyKind = keyof typeof KEYS;
