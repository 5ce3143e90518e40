import { hash } from 'node:crypto';

/** SHA-256 of any string, as 43 URL-safe characters. Different strings hash different bytes. */
export function digest(text: string): string {
  // UTF-8 writes every lone surrogate as the same three bytes, so such text is escaped first.
  return hash('sha256', text.isWellFormed() ? `=${text}` : JSON.stringify(text), 'base64url');
}
