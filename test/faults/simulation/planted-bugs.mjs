const shared = (file) => import(`../../../dist/esm/stores/shared/${file}.js`);

/** Mistakes that the simulation must find. Each is made in one process, on the built package. */
export const BUGS = {
  'sends a settle again without asking whether it arrived': async () => {
    const { prototype } = (await shared('outbox')).Outbox;
    const conclude = Reflect.get(prototype, 'conclude');
    prototype.conclude = function (correction, name, outcome) {
      const isTraced = typeof outcome === 'object' && outcome !== correction.claim;
      conclude.call(this, correction, name, isTraced ? 'unapplied' : outcome);
    };
  },
  'leaves a call that got a 503 charged': async () => {
    (await shared('quota-delivery')).QuotaDelivery.prototype.undo = () => {};
  },
  'takes a settle that was never answered for delivered': async () => {
    const { prototype } = (await shared('outbox')).Outbox;
    const conclude = Reflect.get(prototype, 'conclude');
    prototype.conclude = function (correction, name) {
      conclude.call(this, correction, name, correction.claim);
    };
  },
};

export const plant = (bug) => BUGS[bug]();
