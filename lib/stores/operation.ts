/**
 * - `charge` charges all of its claims or none. `peek` only tells how that would go.
 * - `settle` corrects earlier charges. A claim with a receipt gives back part of that charge, if
 *   it is still there. Any other is charged whether or not it fits, after releasing its holds.
 * - `renew` moves a charge to the present.
 * - `reset` forgets a key. `block` locks it out, and never shortens a block.
 * - `unblock` lifts a block, and leaves the count. Like `reset`, it needs the store itself.
 * - `record` and `credit` are corrections by hand, which charge or give back with no receipt.
 * - `read` tells how a key stands. Like those two and `reset`, it needs the store itself.
 * - `alert` takes its adjustment's id for a quota's present period, if `cost` or more is in use.
 */
export type Operation =
  | 'charge'
  | 'peek'
  | 'settle'
  | 'renew'
  | 'reset'
  | 'block'
  | 'unblock'
  | 'record'
  | 'credit'
  | 'read'
  | 'alert';
