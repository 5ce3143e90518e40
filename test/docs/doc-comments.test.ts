import ts from 'typescript';
import { expect, it } from 'vitest';
import { compile } from './compiler.js';

const { program, fileOf } = compile({
  'names.ts': ['', '/core', '/llm', '/testing']
    .map((path) => `export * from 'nestjs-token-limiter${path}';`)
    .join(''),
});
const checker = program.getTypeChecker();
const exported = checker
  .getExportsOfModule(checker.getSymbolAtLocation(fileOf('names.ts'))!)
  .map((symbol) =>
    symbol.flags & ts.SymbolFlags.Alias ? checker.getAliasedSymbol(symbol) : symbol,
  );

const lacksComment = (symbol: ts.Symbol) => symbol.getDocumentationComment(checker).length === 0;

/** The public methods and fields that a class or an interface declares itself. */
function membersOf(symbol: ts.Symbol) {
  return (symbol.declarations ?? [])
    .filter((node) => ts.isClassDeclaration(node) || ts.isInterfaceDeclaration(node))
    .flatMap((node): readonly ts.NamedDeclaration[] => node.members)
    .filter((member) => member.name !== undefined && !ts.isPrivateIdentifier(member.name))
    .filter((member) => !(ts.getCombinedModifierFlags(member) & ts.ModifierFlags.Private))
    .flatMap(({ name }) => checker.getSymbolAtLocation(name) ?? []);
}

it('every exported name has a doc comment', () => {
  expect(exported.map(({ name }) => name)).toContain('RateLimitModule');
  expect(exported.filter(lacksComment).map(({ name }) => name)).toEqual([]);
});

it('every member of an exported type has a doc comment', () => {
  const bare = exported.flatMap((owner) =>
    membersOf(owner)
      .filter(lacksComment)
      .map(({ name }) => `${owner.name}.${name}`),
  );
  expect(bare).toEqual([]);
});
