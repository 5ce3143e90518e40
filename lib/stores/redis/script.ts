/**
 * Carries out a batch of operations inside Redis. It restates `ledger.ts` and the algorithms in
 * `core/algorithms`, and their comments give the reasons. `wire.ts` writes its arguments and reads
 * its reply.
 *
 * It reads and computes first and writes last, so an error leaves nothing half done. The shebang
 * makes a server that is out of memory or read-only refuse it before it starts.
 *
 * Its shape is for speed. Lua makes every function anew on each run, so what most calls need is
 * one loop, and the rest is inside functions that run on first use. Like a `TallyTable` it has one
 * key open at a time, in local variables. And since a string costs time for each of its bytes, a
 * tally is read and written from its end, and the older entries before that are left where they are.
 */
export const SCRIPT = /* lua */ `#!lua
local call, pack, read, floor = redis.call, struct.pack, struct.unpack, math.floor

local input = ARGV[1]
local serial, deadline, givenTime, nextEpoch, keyCount, at = read('<ddddH', input)

-- A client that loses a reply sends the script again. Its lane keeps the last reply until the
-- batch's deadline has passed, and after that the batch is refused. A reply that holds nothing but
-- the time is a refusal.
local clock = call('TIME')
local serverTime = clock[1] * 1000 + floor(clock[2] / 1000)
local lane = keyCount + 1
local values = call('MGET', unpack(KEYS, 1, lane))
if values[lane] then
  local _, lastSerial = cmsgpack.unpack_one(values[lane])
  if lastSerial == serial then return (select(2, cmsgpack.unpack(values[lane]))) end
  if lastSerial > serial then return { serverTime } end
end
if serverTime > deadline then return { serverTime } end
local storeTime = givenTime >= 0 and givenTime or serverTime

-- What is to be written, by position in KEYS. A patch is the end of a value from its offset on, or
-- the whole value if there is no offset, or false to delete it. An expiry is noted if it has moved.
local patches, offsets, expiries, books = {}, {}, {}, {}

-- The open key: its positions in KEYS, its window, its own time, and its tally, brought up to then.
local position, pagesPosition, window, now, isChanged, storedEpoch, storedExpiry
local time, used, limit, epoch, pending, blockedUntil, skew, freeAt
local refilled, rateSince
local head, length, oldest, newest, swept, lastTime, lastAmount
-- What goes before those fields: the first bytes of the value, as many as are kept, then more.
local value, kept, more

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

-- When a bucket has refilled some tokens.
local function refilledAt(tokens)
  local rate, LATEST_TIME = limit > 0 and limit or 1, 5e15
  local when = time + divide(tokens - 1, window, window - refilled + rate - 1, rate)
  return when < LATEST_TIME and when or LATEST_TIME
end

-- The charge log ---------------------------------------------------------------------------------

-- A page is a string of (time, amount) pairs of doubles. All but the tail lie in a hash, and a
-- key's book holds those that were read or changed. An absent page is empty.
local PAGE_ITEMS, chargeLog = 32, nil
local function log()
  if chargeLog then return chargeLog end
  chargeLog = {}
  local PAGES_SWEPT_PER_WRITE = 4
  local BLANK = string.rep('\\0', PAGE_ITEMS * 16)

  local function book()
    books[position] = books[position] or { key = KEYS[pagesPosition], pages = {}, changed = {} }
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

  local function tail()
    if kept > 0 then kept, more = 0, value:sub(1, kept) .. more end
    return more .. pack('<dd', lastTime, lastAmount)
  end

  local function getPage(level, number)
    if isTail(level, number) then return tail() end
    local own, field = book(), fieldOf(level, number)
    own.pages[field] = own.pages[field]
      or not own.isCleared and call('HGET', own.key, field)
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
    local below, level, span = tail(), 1, PAGE_ITEMS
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
    more = ''
  end

  function chargeLog.reduce(index, taken)
    if index == length - 1 then
      taken = math.min(taken, lastAmount)
      lastAmount = lastAmount - taken
      return taken
    end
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
        more = page:sub(1, -17)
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
    return lastTime, length, passed
  end

  function chargeLog.dropThrough(cutoff)
    local entryTime, index, passed = chargeLog.seek(cutoff, 0)
    if index == length then used = 0 else head, used, oldest = index, used - passed, entryTime end
  end

  function chargeLog.giveBack(amount, mark, chargeTime)
    if mark < head or mark >= length then return end
    used = used - chargeLog.reduce(mark, amount)
    if used > 0 and chargeTime == oldest then chargeLog.dropThrough(-math.huge) end
    if used > 0 and chargeTime == newest and lastAmount == 0 then
      newest = chargeLog.seek(-math.huge, used)
    end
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

  function chargeLog.clear()
    books[position] = nil
    book().isCleared = true
  end

  -- Pages expire with their tally. A write may make their hash anew, without an expiry.
  function chargeLog.expireAt(expiresAt, hasMoved)
    local own = books[position]
    if hasMoved or own and next(own.changed) then book().expiresAt = expiresAt end
  end

  function chargeLog.write(own)
    if own.isCleared then call('UNLINK', own.key) end
    for field in pairs(own.changed) do
      local page = own.pages[field]
      if page == BLANK then call('HDEL', own.key, field) else call('HSET', own.key, field, page) end
    end
    if own.expiresAt then call('PEXPIREAT', own.key, string.format('%d', own.expiresAt)) end
  end

  return chargeLog
end

-- A bucket's troughs -----------------------------------------------------------------------------

-- They go before its fields as (mark, used, refilled) doubles, and are worked on as a list of debts.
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

-- The batch: one step for each claim, as wire.ts writes them, and then one to end -----------------

local END, CHECK, CHARGE, PEEK, OVERRUN, REFUND, RENEW, RESET, BLOCK = 0, 1, 2, 3, 4, 5, 6, 7, 8
local FIXED, BUCKET, SLOTS = 0, 1, 3
local NOTHING, REFUNDABLE = 0, 2
local ENFORCED, DRY_RUN = 1, 2
local NEVER, SLOT_WAIT, MAX_USED = -1, 1000, 4e15

-- Stored format 1. Its last byte is its number.
local FIXED_FIELDS, BUCKET_FIELDS, LOG_FIELDS = '<ddddddddB', '<ddddddddddB', '<dddddddddddddddB'

local reply, replyLength = { serverTime, 0, 0 }, 1
local kind, lastOperation, allFit, enforcedFit

while true do
  local operation, take, role, hasRest, wantedKind, wanted, wantedPages, wantedWindow, claimLimit,
    cost, from = read('<BBBBBHHddd', input, at)
  local claimPending, block, receiptEpoch, receiptMark, chargeTime, charged = 0, 0, nil
  if hasRest == 1 then
    claimPending, block, receiptEpoch, receiptMark, chargeTime, charged, from =
      read('<dddddd', input, from)
  end
  at = from

  -- Close the open key.
  if wanted ~= position and isChanged then
    local patch, last = false, freeAt > blockedUntil and freeAt or blockedUntil
    if last > 0 then
      -- Rounded up to about 4 s, it stays as it is on most writes. Five seconds more are for a
      -- given clock that stands still.
      last = serverTime + (last > now and last - now or 0) + 5000
      local expiresAt = last + -last % 4096
      if length > PAGE_ITEMS then
        if head >= (swept + 1) * PAGE_ITEMS then log().sweep() end
        local hasMoved = expiresAt ~= storedExpiry
        if hasMoved or books[position] then log().expireAt(expiresAt, hasMoved) end
      end
      if kind == FIXED then
        patch = pack(FIXED_FIELDS, time, used, limit, epoch, pending, blockedUntil, skew, expiresAt, 1)
      elseif kind == BUCKET then
        patch = pack(BUCKET_FIELDS, refilled, rateSince,
          time, used, limit, epoch, pending, blockedUntil, skew, expiresAt, 1)
      else
        patch = pack(LOG_FIELDS, lastTime, lastAmount, head, length, oldest, newest, swept,
          time, used, limit, epoch, pending, blockedUntil, skew, expiresAt, 1)
      end
      if more ~= '' then patch = more .. patch end
      local stored = values[position]
      offsets[position] = stored and kept + #patch >= #stored and kept
      if expiresAt ~= storedExpiry or not offsets[position] then expiries[position] = expiresAt end
    end
    patches[position] = patch
  end
  if operation == END then break end

  -- Open the key of this claim, and let go of what is no longer in use.
  if wanted ~= position then
    position, pagesPosition, kind, window = wanted, wantedPages, wantedKind, wantedWindow
    value, kept, more, length, isChanged = values[position], 0, '', 0, false
    local patch = patches[position]
    if patch ~= nil then
      local offset = offsets[position]
      value = patch and offset and value:sub(1, offset) .. patch or patch
    end
    if not value then
      time, used, limit, epoch, blockedUntil, skew, storedExpiry = 0, 0, 0, 0, 0, 0, nil
    elseif value:byte(-1) ~= 1 then
      error('a key has the unknown stored format ' .. value:byte(-1))
    elseif kind == FIXED then
      time, used, limit, epoch, pending, blockedUntil, skew, storedExpiry = read(FIXED_FIELDS, value)
    elseif kind == BUCKET then
      refilled, rateSince, time, used, limit, epoch, pending, blockedUntil, skew, storedExpiry =
        read(BUCKET_FIELDS, value, #value - 80)
      if #value > 81 then more = value:sub(1, -82) end
    else
      kept = #value - 121
      lastTime, lastAmount, head, length, oldest, newest, swept, time, used, limit, epoch, pending,
        blockedUntil, skew, storedExpiry = read(LOG_FIELDS, value, kept + 1)
      if patch then kept, more = 0, value:sub(1, kept) end
    end
    storedEpoch = epoch
    -- The server's clock stepped back by over a second. The key's time goes on from its last write.
    if givenTime < 0 and time > storeTime + skew + 1000 then
      skew, isChanged = time - storeTime, true
    end

    now = storeTime + skew
    if now > time then
      if used > 0 and kind == FIXED then
        if now >= time - time % window + window then used = 0 end
      elseif used > 0 and kind == BUCKET then
        local tokens
        tokens, refilled = divide(now - time, limit > 0 and limit or 1, refilled, window)
        used = tokens < used and used - tokens or 0
      elseif used > 0 and now - window >= oldest then
        if now - window >= newest then used = 0 else log().dropThrough(now - window) end
      end
      time = now
      if blockedUntil <= now then blockedUntil = 0 end
    end
  end

  -- Give back.
  local wait, amount, mark = 0, 0, nil
  if operation == RESET then
    used, blockedUntil, isChanged = 0, 0, true
  elseif operation == REFUND or operation == RENEW then
    -- Ageing may have ended the epoch, but until a write that is not what is stored.
    if receiptEpoch == (isChanged and epoch or storedEpoch) then
      local before = used
      isChanged = true
      if operation == REFUND then pending = math.max(pending - claimPending, 0) end
      if used > 0 and cost > 0 then
        if kind == FIXED then
          used = math.max(used - cost, 0)
        elseif kind == BUCKET then
          bucket().giveBack(cost, receiptMark, chargeTime, charged)
        else
          log().giveBack(cost, receiptMark, chargeTime)
        end
      end
      amount = before - used
    end
  end
  if used == 0 then
    if length > PAGE_ITEMS then log().clear() end
    epoch, pending, refilled, rateSince, kept, more = 0, 0, 0, 0, 0, ''
    head, length, oldest, newest, swept, lastTime, lastAmount = 0, 0, 0, 0, 0, 0, 0
  end

  -- Work out the wait, and what to spend.
  local toSpend = 0
  if operation <= PEEK then
    if cost > claimLimit then
      wait = NEVER
    else
      local excess = used + cost - claimLimit
      if excess > 0 then
        wait = kind == SLOTS and SLOT_WAIT
          or kind == FIXED and time - time % window + window - now
          or kind == BUCKET and refilledAt(excess) - now
          or (excess == used and newest or excess == 1 and oldest or log().seek(-math.huge, excess)) + window - now
      end
      if wait < blockedUntil - now then wait = blockedUntil - now end
    end
  end
  if operation == CHARGE and wait == 0 then
    local isHeldBack = role == ENFORCED and not enforcedFit or role == DRY_RUN and not allFit
    if not isHeldBack then toSpend = cost end
  elseif operation == CHARGE then
    if block > 0 and wait > 0 and blockedUntil <= now and used - pending + cost > claimLimit then
      wait = math.max(block, wait)
      blockedUntil, isChanged = now + wait, true
    end
  elseif operation == CHECK then
    if lastOperation ~= CHECK then allFit, enforcedFit = true, true end
    if wait ~= 0 then allFit, enforcedFit = false, enforcedFit and role == DRY_RUN end
  elseif operation == OVERRUN then
    toSpend = math.min(cost, MAX_USED - used)
  elseif operation == RENEW then
    toSpend, amount = amount, 0
  elseif operation == BLOCK then
    blockedUntil, isChanged = math.max(blockedUntil, now + block), true
  end
  lastOperation = operation

  -- Spend.
  if toSpend > 0 and take ~= NOTHING then
    if kind == BUCKET then
      if claimLimit ~= limit and used > 0 then rateSince = time end
      if more ~= '' then bucket().deepenTroughs() end
    elseif kind ~= FIXED then
      if length == 0 then
        oldest, length = time, 1
      elseif lastTime ~= time and lastAmount > 0 then
        if length % PAGE_ITEMS == 0 then
          log().sealTail()
        else
          more = more .. pack('<dd', lastTime, lastAmount)
        end
        lastAmount, length = 0, length + 1
      end
      newest, lastTime, lastAmount = time, time, lastAmount + toSpend
    end
    amount, used, limit, isChanged = toSpend, used + toSpend, claimLimit, true
    if take == REFUNDABLE then
      pending = math.min(pending + claimPending, used)
      if epoch == 0 then epoch, nextEpoch = nextEpoch, nextEpoch + 1 end
      mark = kind == FIXED and 0 or kind == BUCKET and bucket().markLastCharge() or length - 1
    end
  end

  -- Report what is left.
  freeAt = used == 0 and 0
    or kind == FIXED and time - time % window + window
    or kind == BUCKET and refilledAt(used)
    or newest + window
  if operation ~= CHECK then
    local remaining = used < claimLimit and claimLimit - used or 0
    local resetMs = used == 0 and 0 or kind == SLOTS and SLOT_WAIT or freeAt - now
    if blockedUntil > now then remaining, resetMs = 0, math.max(resetMs, blockedUntil - now) end
    local n = replyLength
    if wait ~= 0 or amount ~= cost then
      reply[n + 1] = -1
      reply[n + 2] = wait
      reply[n + 3] = amount
      n = n + 3
    end
    reply[n + 1] = remaining
    reply[n + 2] = resetMs
    replyLength = n + 2
    if mark then reply[n + 3], reply[n + 4], reply[n + 5], replyLength = epoch, mark, time, n + 5 end
  end
  -- A key with nothing to remember starts anew, as it would in the next batch.
  if isChanged and used == 0 and blockedUntil == 0 then time, skew, now = storeTime, 0, storeTime end
end

call('SET', KEYS[lane], cmsgpack.pack(serial, reply), 'PXAT', ARGV[2])
for each = 1, keyCount do
  local key, patch, offset = KEYS[each], patches[each], offsets[each]
  local expiresAt = expiries[each] and string.format('%d', expiries[each])
  if patch == false then
    call('UNLINK', key)
  elseif offset then
    call('SETRANGE', key, offset == 0 and '0' or string.format('%d', offset), patch)
    if expiresAt then call('PEXPIREAT', key, expiresAt) end
  elseif patch then
    call('SET', key, patch, 'PXAT', expiresAt)
  end
  if patch ~= nil and books[each] then log().write(books[each]) end
end
return reply
`;
