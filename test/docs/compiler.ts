import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import ts from 'typescript';

export const ROOT = fileURLToPath(new URL('../..', import.meta.url));

const OPTIONS: ts.CompilerOptions = {
  target: ts.ScriptTarget.ES2023,
  module: ts.ModuleKind.NodeNext,
  moduleDetection: ts.ModuleDetectionKind.Force,
  types: ['node'],
  strict: true,
  isolatedModules: true,
  experimentalDecorators: true,
  emitDecoratorMetadata: true,
  noEmit: true,
};

/**
 * Compiles modules that exist only in memory, by their paths from the root, as a strict Nest app
 * would. In them 'nestjs-token-limiter' is the published types in `dist/`.
 */
export function compile(sources: Record<string, string>) {
  const files = new Map(Object.entries(sources).map(([path, text]) => [join(ROOT, path), text]));
  const host = ts.createCompilerHost(OPTIONS);
  host.readFile = (path) => files.get(path) ?? ts.sys.readFile(path);
  const program = ts.createProgram([...files.keys()], OPTIONS, host);

  const fileOf = (path: string) => program.getSourceFile(join(ROOT, path))!;
  const errorsIn = (file: ts.SourceFile) =>
    [...program.getSyntacticDiagnostics(file), ...program.getSemanticDiagnostics(file)].map(
      (diagnostic) => ts.formatDiagnostic(diagnostic, host),
    );
  return { program, fileOf, errorsIn };
}
