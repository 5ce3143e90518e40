/**
 * Carries out a batch of operations inside Redis. It restates `ledger.ts` and the algorithms in
 * `core/algorithms`, name for name, and their comments give the reasons. `wire.ts` writes its
 * argument and reads its reply.
 *
 * It reads and computes first and writes last, so an error leaves nothing half done. The shebang
 * makes a server that is out of memory or read-only refuse it before it starts.
 *
 * Two habits are for speed. Like a `TallyTable` it has one key open at a time, in local variables.
 * And since Lua makes every function anew on each call, the parts that few calls need are inside
 * functions that run on first use.
 */
export const SCRIPT = /* lua */ `#!lua
local call, pack, read, floor = redis.call, struct.pack, struct.unpack, math.floor

local input = cjson.decode(ARGV[1])
local serial, deadline, patience, givenTime, nextEpoch, keyCount = unpack(input, 1, 6)

-- A client that loses a reply sends the script again. KEYS[1] keeps the last reply of this lane
-- of this process until the batch's deadline has passed, and after that the batch is refused.
-- A reply that holds nothing but the time is a refusal.
local clock = call('TIME')
local serverTime = clock[1] * 1000 + floor(clock[2] / 1000)
local values = call('MGET', unpack(KEYS, 1, keyCount + 1))
if values[1] then
  local _, lastSerial = cmsgpack.unpack_one(values[1])
  if lastSerial == serial then return (select(2, cmsgpack.unpack(values[1]))) end
  if lastSerial > serial then return { serverTime } end
end
if serverTime > deadline then return { serverTime } end
local storeTime = givenTime >= 0 and givenTime or serverTime

-- By position in KEYS: the expiry that each changed key had and is to have, and its pages.
local oldExpiries, newExpiries, books = {}, {}, {}

-- The open key: its position in KEYS, its budget, its own time, and its tally.
local position, kind, window, now, isChanged
local time, used, limit, epoch, pending, blockedUntil, skew
local refilled, rateSince, troughs
local head, length, oldest, newest, swept, tail

-- The quotient and remainder of (a * b + add) / divisor. A large product is built bit by bit.
local function divide(a, b, add, divisor)
  local dividend = a * b + add
  if dividend < 2 ^ 52 then
    local rest = dividend % divisor
    return (dividend - rest) / divisor, rest
  end
  local whole, stepWhole = floor(add / divisor), floor(a / divisor)
  local rest, stepRest = add - whole * divisor, a - stepWhole * divisor
  while b > 0 do
    if b % 2 == 1 then
      whole, rest = whole + stepWhole, rest + stepRest
      if rest >= divisor then whole, rest = whole + 1, rest - divisor end
    end
    b, stepWhole, stepRest = floor(b / 2), stepWhole * 2, stepRest * 2
    if stepRest >= divisor then stepWhole, stepRest = stepWhole + 1, stepRest - divisor end
  end
  return whole, rest
end

-- The charge log ---------------------------------------------------------------------------------

-- A page is a string of (time, amount) pairs of doubles. All but the tail lie in a hash, and a
-- key's book holds those that were read or changed. An absent page is empty.
local chargeLog
local function log()
  if chargeLog then return chargeLog end
  chargeLog = {}
  local PAGE_ITEMS, PAGES_SWEPT_PER_WRITE = 32, 4
  local BLANK = string.rep('\\0', PAGE_ITEMS * 16)

  local function book()
    books[position] = books[position] or { pages = {}, changed = {} }
    return books[position]
  end

  local function fieldOf(level, number)
    return string.format('%d', level == 0 and number + 1 or -(number * 8 + level))
  end

  local function isTail(level, number)
    return level == 0 and number == floor((length - 1) / PAGE_ITEMS)
  end

  local function itemsAt(span)
    return span == 1 and length or floor((length - 1) / span)
  end

  local function getPage(level, number)
    if isTail(level, number) then return tail end
    local own, field = book(), fieldOf(level, number)
    own.pages[field] = own.pages[field]
      or not own.isCleared and call('HGET', KEYS[input[position * 3 + 3]], field)
      or BLANK
    return own.pages[field]
  end

  local function setPage(level, number, page)
    local own, field = book(), fieldOf(level, number)
    own.pages[field], own.changed[field] = page, true
  end

  local function withItem(page, slot, itemTime, amount)
    return page:sub(1, slot * 16) .. pack('<dd', itemTime, amount) .. page:sub(slot * 16 + 17)
  end

  local function isEmpty(page)
    for from = 9, #page, 16 do
      if read('<d', page, from) > 0 then return false end
    end
    return true
  end

  function chargeLog.sealTail()
    local below, level, span = tail, 1, PAGE_ITEMS
    setPage(0, length / PAGE_ITEMS - 1, below)
    while length % span == 0 and length - span >= head do
      local item = length / span - 1
      local slot, number = item % PAGE_ITEMS, floor(item / PAGE_ITEMS)
      local followsLiveItem = slot > 0 and (item - 1) * span >= head
      local items, sum = { read('<' .. string.rep('dd', PAGE_ITEMS), below) }, 0
      for index = 2, PAGE_ITEMS * 2, 2 do sum = sum + items[index] end
      local page = followsLiveItem and getPage(level, number) or BLANK
      below = withItem(page, slot, items[PAGE_ITEMS * 2 - 1], sum)
      setPage(level, number, below)
      level, span = level + 1, span * PAGE_ITEMS
    end
    tail = ''
  end

  function chargeLog.reduce(index, taken)
    local level, span = 0, 1
    while true do
      local item = floor(index / span)
      if level > 0 and (item * span < head or item >= itemsAt(span)) then return taken end
      local slot, number = item % PAGE_ITEMS, floor(item / PAGE_ITEMS)
      local page = getPage(level, number)
      local itemTime, amount = read('<dd', page, slot * 16 + 1)
      taken = math.min(taken, amount)
      page = withItem(page, slot, itemTime, amount - taken)
      if isTail(level, number) then
        tail = page
      else
        setPage(level, number, taken == amount and isEmpty(page) and BLANK or page)
      end
      level, span = level + 1, span * PAGE_ITEMS
    end
  end

  -- Returns the time and index of the entry where it stops, and the sum that it passed.
  function chargeLog.seek(cutoff, sum)
    local index, passed, level, span, mayClimb = head, 0, 0, 1, true
    while index < length do
      local item = index / span
      local first = item % PAGE_ITEMS
      if mayClimb and first == 0 and index + span * PAGE_ITEMS < length then
        level, span = level + 1, span * PAGE_ITEMS
      else
        local slot, stop = first, math.min(PAGE_ITEMS, first + itemsAt(span) - item)
        local page = first < stop and getPage(level, floor(item / PAGE_ITEMS))
        while slot < stop do
          local itemTime, amount = read('<dd', page, slot * 16 + 1)
          if amount > 0 and itemTime > cutoff and passed + amount >= sum then
            if level == 0 then return itemTime, index, passed end
            break
          end
          passed, slot, index = passed + amount, slot + 1, index + span
        end
        if slot < PAGE_ITEMS and level > 0 then
          level, span, mayClimb = level - 1, span / PAGE_ITEMS, false
        end
      end
    end
    return (read('<d', tail, #tail - 15)), length, passed
  end

  function chargeLog.dropThrough(cutoff)
    local entryTime, index, passed = chargeLog.seek(cutoff, 0)
    if index == length then used = 0 else head, used, oldest = index, used - passed, entryTime end
  end

  -- Expired pages are deleted a few at a time, which is faster than new ones can be made.
  function chargeLog.sweep()
    for _ = 1, math.min(floor(head / PAGE_ITEMS) - swept, PAGES_SWEPT_PER_WRITE) do
      swept = swept + 1
      local level, ended = 0, swept
      while ended % 1 == 0 do
        setPage(level, ended - 1, BLANK)
        level, ended = level + 1, ended / PAGE_ITEMS
      end
    end
  end

  -- Returns whether it wrote a page.
  function chargeLog.write(own, key)
    if own.isCleared then call('UNLINK', key) end
    for field in pairs(own.changed) do
      local page = own.pages[field]
      if page == BLANK then call('HDEL', key, field) else call('HSET', key, field, page) end
    end
    return next(own.changed) ~= nil
  end

  return chargeLog
end

-- A bucket's troughs -----------------------------------------------------------------------------

-- They are stored as a string of (mark, used, refilled) doubles, and worked on as a list of debts.
local bucketRefunds
local function bucket()
  if bucketRefunds then return bucketRefunds end
  bucketRefunds = {}
  local MAX_TROUGHS = 8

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
    for from = 1, #troughs, 24 do
      local trough = {}
      trough.mark, trough.used, trough.refilled = read('<ddd', troughs, from)
      lowerTo(trough, owed)
      list[#list + 1] = trough
    end
    return list, owed
  end

  local function keep(list)
    for index, trough in ipairs(list) do
      list[index] = pack('<ddd', trough.mark, trough.used, trough.refilled)
    end
    troughs = table.concat(list)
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

-- The open tally, of any algorithm ---------------------------------------------------------------

local function fallsTo(level)
  if kind == 'fixed' then return time - time % window + window end
  if kind == 'bucket' then
    local rate, longestWait = limit > 0 and limit or 1, 999999999999999
    local wait = divide(used - level - 1, window, window - refilled + rate - 1, rate)
    return time + (wait < longestWait and wait or longestWait)
  end
  if level == 0 then return newest + window end
  if used - level == 1 then return oldest + window end
  return log().seek(-math.huge, used - level) + window
end

-- For a time after the last write, and a tally that is not empty. A bucket adds its new progress.
local function usedLater()
  if kind == 'fixed' then return now < time - time % window + window and used or 0 end
  if kind == 'bucket' then
    local tokens, progress = divide(now - time, limit > 0 and limit or 1, refilled, window)
    return tokens < used and used - tokens or 0, progress
  end
  if now - window < oldest then return used end
  return now - window < newest and used - select(3, log().seek(now - window, 0)) or 0
end

-- When nothing is left to remember, by the store's clock. It is rounded up to about 4 s, so most
-- writes leave the key's expiry as it is.
local function expiry()
  local last = used > 0 and fallsTo(0) or 0
  if blockedUntil > last then last = blockedUntil end
  return last > 0 and last - skew + (skew - last) % 4096
end

local function empty()
  if length > 32 then books[position] = { pages = {}, changed = {}, isCleared = true } end
  used, epoch, pending, refilled, rateSince, troughs = 0, 0, 0, 0, 0, ''
  head, length, swept, tail = 0, 0, 0, ''
end

-- Every write starts with this.
local function advance()
  if oldExpiries[position] == nil then oldExpiries[position] = expiry() end
  isChanged = true
  if now <= time then return end
  if used > 0 then
    if kind == 'fixed' or kind == 'bucket' then
      used, refilled = usedLater()
    elseif now - window >= newest then
      used = 0
    elseif now - window >= oldest then
      log().dropThrough(now - window)
    end
    if used == 0 then empty() end
  end
  time = now
  if blockedUntil <= now then blockedUntil = 0 end
end

-- Stored format 1 --------------------------------------------------------------------------------

local function close()
  if not isChanged then return end
  isChanged, newExpiries[position] = false, expiry()
  if used == 0 and blockedUntil == 0 then
    values[position] = false
  elseif kind == 'fixed' then
    values[position] = pack('<Bddddddd', 1, time, used, limit, epoch, pending, blockedUntil, skew)
  elseif kind == 'bucket' then
    values[position] = pack('<Bdddddddddc0', 1, time, used, limit, epoch, pending, blockedUntil,
      skew, refilled, rateSince, troughs)
  else
    if head >= (swept + 1) * 32 then log().sweep() end
    values[position] = pack('<Bddddddddddddc0', 1, time, used, limit, epoch, pending, blockedUntil,
      skew, head, length, oldest, newest, swept, tail)
  end
end

local function open(wanted)
  close()
  position, kind, window = wanted, input[wanted * 3 + 1], input[wanted * 3 + 2]
  local value, format, from = values[wanted], 1, 0
  length = 0
  if not value then
    time, limit, blockedUntil, skew, oldest, newest = 0, 0, 0, 0, 0, 0
    empty()
  elseif value:byte() ~= format then
    error('a key has the unknown stored format ' .. value:byte())
  elseif kind == 'fixed' then
    format, time, used, limit, epoch, pending, blockedUntil, skew = read('<Bddddddd', value)
  elseif kind == 'bucket' then
    format, time, used, limit, epoch, pending, blockedUntil, skew, refilled, rateSince, from =
      read('<Bddddddddd', value)
    troughs = from > #value and '' or value:sub(from)
  else
    format, time, used, limit, epoch, pending, blockedUntil, skew, head, length, oldest, newest,
      swept, from = read('<Bdddddddddddd', value)
    tail = value:sub(from)
  end
  -- The server's clock stepped back by over a second. The key's time goes on from its last write.
  if givenTime < 0 and time > storeTime + skew + 1000 then
    skew, isChanged, oldExpiries[position] = time - storeTime, true, false
  end
  now = storeTime + skew
end

-- The ledger. A claim lies in the input from a position on, in the order that wire.ts gives. -------

-- A wait of -1 stands for never. The wait for a slot is a hint of one second.
local function waitOf(claimLimit, cost)
  if cost > claimLimit then return -1 end
  local inUse, wait = (now <= time or used == 0) and used or usedLater(), 0
  if inUse + cost > claimLimit then
    wait = kind == 'slots' and 1000 or fallsTo(claimLimit - cost) - now
  end
  return wait > blockedUntil - now and wait or blockedUntil - now
end

local function lock(duration)
  advance()
  blockedUntil = math.max(blockedUntil, now + duration)
  return blockedUntil - now
end

-- Returns the amount spent, and the receipt's mark if it issued one.
local function spend(how, claimLimit, cost, claimPending)
  if cost == 0 or how == 'nothing' then return 0 end
  advance()
  if kind == 'bucket' then
    if claimLimit ~= limit and used > 0 then rateSince = time end
    if troughs ~= '' then bucket().deepenTroughs() end
  elseif kind ~= 'fixed' then
    local lastTime, lastAmount
    if length == 0 then oldest = time else lastTime, lastAmount = read('<dd', tail, #tail - 15) end
    if lastTime == time or lastAmount == 0 then
      tail = tail:sub(1, -17) .. pack('<dd', time, lastAmount + cost)
    else
      if #tail == 32 * 16 then log().sealTail() end
      tail, length = tail .. pack('<dd', time, cost), length + 1
    end
    newest = time
  end
  used, limit = used + cost, claimLimit
  if how ~= 'refundable' then return cost end
  pending = math.min(pending + claimPending, used)
  if epoch == 0 then epoch, nextEpoch = nextEpoch, nextEpoch + 1 end
  return cost, kind == 'fixed' and 0 or kind == 'bucket' and bucket().markLastCharge() or length - 1
end

local function refund(amount, receiptEpoch, mark, chargeTime, charged)
  advance()
  local before = used
  if receiptEpoch ~= epoch or amount == 0 then return 0 end
  if kind == 'fixed' then
    used = math.max(used - amount, 0)
  elseif kind == 'bucket' then
    bucket().giveBack(amount, mark, chargeTime, charged)
  elseif mark >= head and mark < length then
    used = used - log().reduce(mark, amount)
    if used > 0 and chargeTime == oldest then log().dropThrough(-math.huge) end
    if used > 0 and chargeTime == newest and read('<d', tail, #tail - 7) == 0 then
      newest = log().seek(-math.huge, used)
    end
  end
  if used == 0 then empty() end
  return before - used
end

local reply, replyLength = { serverTime }, 1

local function take(operation, at, isHeldBack)
  if input[at] ~= position then open(input[at]) end
  local how, claimLimit, cost = isHeldBack and 'nothing' or input[at + 1], input[at + 3], input[at + 4]
  local claimPending, block, wait, amount, mark = input[at + 5], input[at + 6], 0, 0, nil
  if operation == 'charge' then
    wait = waitOf(claimLimit, cost)
    if wait == 0 then
      amount, mark = spend(how, claimLimit, cost, claimPending)
    elseif block > 0 and wait > 0 and blockedUntil <= now then
      local certain = (now <= time and used or usedLater()) - pending
      if certain + cost > claimLimit then wait = lock(math.max(block, wait)) end
    end
  elseif operation == 'peek' then
    wait = waitOf(claimLimit, cost)
  elseif operation == 'overrun' then
    local room = 4e15 - ((now <= time or used == 0) and used or usedLater())
    amount, mark = spend(how, claimLimit, math.min(cost, room), claimPending)
  elseif operation == 'refund' and input[at + 7] == epoch then
    pending = math.max(pending - claimPending, 0)
    amount = refund(cost, unpack(input, at + 7, at + 10))
  elseif operation == 'renew' and input[at + 7] == epoch then
    amount, mark = spend(how, claimLimit, refund(cost, unpack(input, at + 7, at + 10)), claimPending)
  elseif operation == 'reset' then
    advance()
    blockedUntil = 0
    empty()
  elseif operation == 'block' then
    lock(block)
  end

  local inUse, remaining, resetMs = (now <= time or used == 0) and used or usedLater(), 0, 0
  if inUse > 0 then resetMs = kind == 'slots' and 1000 or fallsTo(0) - now end
  if blockedUntil > now then
    resetMs = math.max(resetMs, blockedUntil - now)
  elseif inUse < claimLimit then
    remaining = claimLimit - inUse
  end
  local n = replyLength
  reply[n + 1] = wait
  reply[n + 2] = remaining
  reply[n + 3] = resetMs
  reply[n + 4] = amount
  replyLength = n + 4
  if mark then reply[n + 5], reply[n + 6], reply[n + 7], replyLength = epoch, mark, time, n + 7 end
  -- A key with nothing to remember starts anew, as it would in the next batch.
  if used == 0 and blockedUntil == 0 then time, skew, now = 0, 0, storeTime end
end

-- The batch --------------------------------------------------------------------------------------

local at, inputLength = keyCount * 3 + 7, #input
while at <= inputLength do
  local operation, count = input[at], input[at + 1]
  local width = (operation == 'refund' or operation == 'renew') and 11 or 7
  local first, last = at + 2, at + 2 + (count - 1) * width
  local allFit, enforcedFit = true, true
  if operation == 'charge' and count > 1 then
    for claim = first, last, width do
      open(input[claim])
      if waitOf(input[claim + 3], input[claim + 4]) ~= 0 then
        allFit, enforcedFit = false, enforcedFit and input[claim + 2] == 1
      end
    end
  end
  for claim = first, last, width do
    take(operation, claim, not (allFit or enforcedFit and input[claim + 2] == 0))
  end
  at = last + width
end
close()

local laneTtl = string.format('%d', deadline - serverTime + patience)
call('SET', KEYS[1], cmsgpack.pack(serial, reply), 'PX', laneTtl)
for each = 2, keyCount + 1 do
  local expiresAt, pagesKey = newExpiries[each], KEYS[input[each * 3 + 3]]
  local wrotePages = books[each] and log().write(books[each], pagesKey)
  if expiresAt == false then
    call('UNLINK', KEYS[each])
  elseif expiresAt == oldExpiries[each] and expiresAt and givenTime < 0 and not wrotePages then
    call('SET', KEYS[each], values[each], 'KEEPTTL')
  elseif expiresAt then
    -- The five seconds more are for a given clock that stands still.
    local ttl = string.format('%d', math.max(expiresAt - storeTime, 0) + 5000)
    call('SET', KEYS[each], values[each], 'PX', ttl)
    if pagesKey then call('PEXPIRE', pagesKey, ttl) end
  end
end
return reply
`;
