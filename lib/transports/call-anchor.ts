class CallAnchor {}

/**
 * An anchor for a call none of whose arguments is sure to be its own. The first use adds one to
 * `args`, at an `index` where it moves nothing that Nest reads.
 */
export function addedAnchor(args: unknown[], index: number): object {
  const found = args.find((each) => each instanceof CallAnchor);
  if (found) return found;
  const anchor = new CallAnchor();
  args.length = Math.max(args.length, index);
  args.splice(index, 0, anchor);
  return anchor;
}
