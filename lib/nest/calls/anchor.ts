/** A base class whose constructor returns an object lets a subclass put its fields on that. */
// oxlint-disable-next-line typescript/no-extraneous-class
class Adopter {
  constructor(target: object) {
    return target;
  }
}

/**
 * Keeps a call in a private field of its transport's anchor. Logging a request does not walk into
 * that, and it is several times cheaper to add than a property that is not enumerable.
 */
export class Anchor extends Adopter {
  #value: unknown;

  static valueAt<T>(anchor: unknown): T | undefined {
    const isAnchor = typeof anchor === 'object' && anchor !== null && #value in anchor;
    return isAnchor ? (anchor.#value as T) : undefined;
  }

  static attach(anchor: object, value: unknown): void {
    (#value in anchor ? anchor : new Anchor(anchor)).#value = value;
  }
}
