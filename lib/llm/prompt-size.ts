import { BadInputException } from '../policy/request.js';
import type { Shape } from './readers/reader.js';

/** For the role and the marks round a message, and once more for those that start the answer. */
const TOKENS_PER_MESSAGE = 8;
/** For an image, a file, or anything else whose tokens the request does not show. */
const TOKENS_PER_ATTACHMENT = 2000;
const MAX_DEPTH = 100;

/** Fields of a request that the model never reads. Some hold an app's own objects. */
const SETTINGS = new Set([
  'model',
  'modelId',
  'stream_options',
  'inferenceConfig',
  'abortSignal',
  'signal',
  'headers',
  'httpOptions',
  'callbacks',
  'experimental_context',
  'experimental_telemetry',
]);

const MESSAGE_LISTS = new Set(['messages', 'input', 'contents', 'prompt']);

/**
 * The fields that lead from a message to its parts. Under any other, such as a tool's arguments or
 * a schema, the model reads JSON: names count there, and nothing is an attachment.
 */
const PATHS_TO_PARTS = new Set([
  'content',
  'parts',
  'source',
  'output',
  'toolResult',
  'functionResponse',
]);

/** Longer than any role or type of a part. A lenient server shows the model whatever role it gets. */
const LONGEST_LABEL = 40;

/** In a part, these hold an attachment or its address, in one API or another. */
const ATTACHMENTS = new Set([
  'image',
  'image_url',
  'input_audio',
  'audio',
  'video',
  'file',
  'file_data',
  'file_id',
  'file_url',
  'fileId',
  'inlineData',
  'inline_data',
  'fileData',
  'data',
  'base64',
  'bytes',
  's3Location',
  'url',
]);

/** The most input that a request shows, in time linear in its size. */
export function promptSize(request: Shape, countTokens: (text: string) => number): number {
  const prompt = new Prompt();
  prompt.addRequest(request, 1);
  return prompt.allowance + countTokens(prompt.texts.join('\n'));
}

class Prompt {
  readonly texts: string[] = [];
  allowance = TOKENS_PER_MESSAGE;

  /** The instances of classes that are being walked, since those may refer to themselves. */
  private readonly open = new Set<object>();

  addRequest(request: Shape, depth: number): void {
    for (const name of Object.keys(request)) {
      const value = request[name];
      if (SETTINGS.has(name) || name.startsWith('lc_')) continue;
      if (typeof value === 'string') this.texts.push(value);
      else if (typeof value !== 'object' || value === null) continue;
      else if (name === 'config' && depth === 1) this.addRequest(value, 2);
      else if (!MESSAGE_LISTS.has(name)) this.add(value, depth + 1, false);
      else {
        for (const message of Array.isArray(value) ? value : [value]) {
          if (typeof message === 'object') this.allowance += TOKENS_PER_MESSAGE;
          this.add(message, depth + 2, true);
        }
      }
    }
  }

  private add(value: unknown, depth: number, isPart: boolean): void {
    if (typeof value === 'string') this.texts.push(value);
    else if (typeof value === 'number' || typeof value === 'boolean') this.texts.push(`${value}`);
    else if (value === null && !isPart) this.texts.push('null');
    else if (typeof value === 'object' && value !== null) {
      if (depth > MAX_DEPTH) {
        throw new BadInputException(`The request is nested more than ${MAX_DEPTH} levels deep`);
      }
      if (!isPart) this.texts.push('{}');
      if (Array.isArray(value)) for (const item of value) this.add(item, depth + 1, isPart);
      else this.addObject(value, depth, isPart);
    }
  }

  private addObject(object: Shape, depth: number, isPart: boolean): void {
    const standard = object['~standard'];
    if (typeof standard?.validate === 'function') return this.addSchema(standard, depth);
    if (Object.getPrototypeOf(object) === Object.prototype)
      return this.addFields(object, depth, isPart);
    if (ArrayBuffer.isView(object) || typeof object.callTool === 'function') {
      this.allowance += TOKENS_PER_ATTACHMENT;
    } else if (!this.open.has(object)) {
      this.open.add(object);
      this.addFields(object, depth, isPart);
      this.open.delete(object);
    }
  }

  private addFields(object: Shape, depth: number, isPart: boolean): void {
    // A document's source, or a LangChain block, can be plain text in a field named `data`.
    const isText = object.type === 'text' || object.source_type === 'text';
    const isInstance = this.open.has(object);
    for (const name of Object.keys(object)) {
      const value = object[name];
      if (value === undefined || typeof value === 'function') continue;
      if (isInstance && name.startsWith('lc_')) continue;
      if (!isPart) {
        this.texts.push(`"${name}":`);
        this.add(value, depth + 1, false);
      } else if (ATTACHMENTS.has(name) && !isText) {
        if (value !== null) this.allowance += TOKENS_PER_ATTACHMENT;
      } else if (!isLabel(name, value)) {
        this.add(value, depth + 1, leadsToParts(object, name));
      }
    }
  }

  /** A schema of Zod or its like is sent as JSON Schema. One that cannot say how is an attachment. */
  private addSchema(standard: Shape, depth: number): void {
    let schema: unknown;
    try {
      schema = standard.jsonSchema.input({ target: 'draft-07' });
    } catch {
      this.allowance += TOKENS_PER_ATTACHMENT;
    }
    this.add(schema && { ...schema }, depth, false);
  }
}

/** Whether a field says what its message or part is, or proves where that came from. */
function isLabel(name: string, value: unknown): boolean {
  if (typeof value !== 'string') return false;
  if (name === 'role' || name === 'type') return value.length <= LONGEST_LABEL;
  return name === 'signature' || name === 'thoughtSignature';
}

function leadsToParts(part: Shape, name: string): boolean {
  // Bedrock wraps a file in `document`, and the Vercel AI SDK a tool's parts in `value`.
  return (
    PATHS_TO_PARTS.has(name) || name === 'document' || (name === 'value' && part.type === 'content')
  );
}
