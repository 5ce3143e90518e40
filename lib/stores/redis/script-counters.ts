import { MAX_ALERTS } from '../../core/algorithms/quota.js';
import { doubles, type KindScript, Layout, tallyLayout } from './script-kind.js';

/** Restates `Counter`. After a credit, `limit` holds `-1 - (olderUse * 2 + generation)`. */
const COUNTER = {
  empty: 'if limit < 0 then limit = 0 end',
  record: 'if limit >= 0 then limit = rate end',
  mark: 'limit < 0 and (-1 - limit) % 2 or 0',
  giveBack: /* lua */ `
    local taken = cost < used and cost or used
    if limit < 0 and receiptMark ~= (-1 - limit) % 2 then
      taken = math.min(taken, floor((-1 - limit) / 2))
      limit = limit + taken * 2
    end
    used = used - taken`,
  forgive: /* lua */ `
    used = used - amount
    if epoch ~= 0 then limit = -1 - (used * 2 + (limit < 0 and -limit % 2 or 1)) end`,
};

const WINDOW_END = 'time - time % window + window';

/** Restates `FixedWindow`. */
export const FIXED_WINDOW: KindScript = {
  ...COUNTER,
  is: 'kind == FIXED',
  fields: tallyLayout(),
  isSound: 'kept == 0',
  open: '',
  age: `if now >= ${WINDOW_END} then used = 0 end`,
  fallsBy: WINDOW_END,
  freeAt: WINDOW_END,
  hasMovedPast: 'chargeTime + skew < time - time % window',
};

const ALERT = new Layout(doubles('alert'));

const START_COUNT = /* lua */ `
  used, index, chargedAt, keptUntil, more = 0, periodIndex, storeTime, periodKeptUntil, ''`;

/**
 * Restates `Quota`, with its alerts before its fields. The script knows only the present period.
 * For a count that is ahead of that, `reply.ts` puts the waits right.
 */
export const QUOTA: KindScript = {
  ...COUNTER,
  is: 'kind == QUOTA',
  fields: tallyLayout('index', 'chargedAt', 'keptUntil'),
  isSound: `kept % ${ALERT.bytes} == 0`,
  open: 'if kept > 0 then kept, more = 0, value:sub(1, kept) end',
  age: /* lua */ `
    if keptUntil > 0 and (periodIndex > index or anchor > chargedAt and anchor <= storeTime) then
      ${START_COUNT}
    end`,
  fallsBy: 'periodEnd + skew',
  freeAt: 'periodEnd + skew',
  hasMovedPast: 'periodEnd < NEVER and chargeTime < periodStart',
  record: /* lua */ `
    if keptUntil == 0 then ${START_COUNT} elseif storeTime > chargedAt then chargedAt = storeTime end
    ${COUNTER.record}`,
};

/** Sets `isRepeat` if the open quota has the step's alert, and else adds it. */
export const TAKE_ALERT = /* lua */ `
  for from = 1, #more, ${ALERT.bytes} do
    isRepeat = isRepeat or read(${ALERT.format}, more, from) == receiptMark
  end
  if not isRepeat then
    more, isChanged = (more .. pack(${ALERT.format}, receiptMark)):sub(-${MAX_ALERTS * ALERT.bytes}), true
  end`;
