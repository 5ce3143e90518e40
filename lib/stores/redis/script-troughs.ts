import { MAX_TROUGHS } from '../../core/algorithms/token-bucket.js';

/** The part of the script that restates the refunds of `TokenBucket`. It works on the open key. */
export const TROUGHS_SCRIPT = /* lua */ `
-- Troughs go before a bucket's fields as (mark, used, refilled) doubles, and are worked on as a
-- list of debts.
local bucketRefunds
local function bucket()
  if bucketRefunds then return bucketRefunds end
  bucketRefunds = {}
  local MAX_TROUGHS = ${MAX_TROUGHS}

  local function isLess(a, b)
    return a.used < b.used or (a.used == b.used and a.refilled > b.refilled)
  end

  local function lowerTo(debt, ceiling)
    if isLess(ceiling, debt) then debt.used, debt.refilled = ceiling.used, ceiling.refilled end
  end

  local function subtract(debt, amount)
    local borrow = debt.refilled < amount.refilled and 1 or 0
    debt.used = math.max(debt.used - amount.used + borrow, 0)
    debt.refilled = debt.used > 0 and debt.refilled - amount.refilled + borrow * window or 0
  end

  -- Returns the troughs, none above what is owed now, and that debt.
  local function deepened()
    local list, owed = {}, { used = used, refilled = refilled }
    for from = 1, #more, 24 do
      local trough = {}
      trough.mark, trough.used, trough.refilled = read('<ddd', more, from)
      lowerTo(trough, owed)
      list[#list + 1] = trough
    end
    return list, owed
  end

  local function keep(list)
    for index, trough in ipairs(list) do
      list[index] = pack('<ddd', trough.mark, trough.used, trough.refilled)
    end
    more = table.concat(list)
  end

  function bucketRefunds.deepenTroughs()
    keep((deepened()))
  end

  function bucketRefunds.markLastCharge()
    local list, owed = deepened()
    owed.mark = (#list > 0 and list[#list].mark or 0) + 1
    list[#list + 1] = owed
    if #list > MAX_TROUGHS then
      local closest, smallestGap = 0, math.huge
      for index = 1, #list - 1 do
        local gap = list[index + 1].used - list[index].used
        if gap < smallestGap then closest, smallestGap = index, gap end
      end
      lowerTo(list[closest + 1], list[closest])
      table.remove(list, closest)
    end
    keep(list)
    return owed.mark
  end

  function bucketRefunds.giveBack(amount, mark, chargeTime, charged)
    local list, owed = deepened()
    local own = 1
    while list[own].mark < mark do own = own + 1 end
    local unrefilled = { used = 0, refilled = 0 }
    if chargeTime >= rateSince then
      local tokens, rest = divide(time - chargeTime, math.max(limit, 1), 0, window)
      unrefilled.used, unrefilled.refilled = charged - tokens, rest
    end
    local refund = { used = amount, refilled = 0 }
    lowerTo(refund, isLess(list[own], unrefilled) and unrefilled or list[own])
    subtract(owed, refund)
    for later = own, #list do subtract(list[later], refund) end
    for earlier = 1, own - 1 do lowerTo(list[earlier], list[own]) end
    used, refilled = owed.used, owed.refilled
    keep(list)
  end

  return bucketRefunds
end
`;
