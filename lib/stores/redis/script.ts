/**
 * Carries out a batch of operations inside Redis. It restates `ledger.ts` and the algorithms in
 * `core/algorithms`, name for name, and their comments give the reasons. `wire.ts` writes its
 * arguments and reads its reply.
 *
 * It reads and computes first and writes last, so an error leaves nothing half done. The shebang
 * makes a server that is out of memory or read-only refuse it before it starts.
 */
export const SCRIPT = /* lua */ `#!lua
local call, pack, read = redis.call, struct.pack, struct.unpack
local floor, min, max, sub = math.floor, math.min, math.max, string.sub

local FORMAT = 1
local DONE, TOO_LATE = 0, 1
local CHARGE, PEEK, OVERRUN, REFUND, RENEW, RESET, BLOCK = 0, 1, 2, 3, 4, 5, 6
local FIXED, SLIDING, BUCKET, SLOTS = 0, 1, 2, 3
local TAKE_NOTHING, TAKE_REFUNDABLE = 0, 2
local NEVER, MAX_LIMIT, MAX_USED, EXACT_BELOW = math.huge, 999999999999999, 4e15, 2 ^ 52
local PAGE_ITEMS, MAX_TROUGHS, SLOT_WAIT = 32, 8, 1000
local STEP_TOLERANCE, EXPIRY_GRACE, PAGES_SWEPT_PER_WRITE = 1000, 5000, 4

local input = ARGV[1]
local serial, deadline, patience, givenTime, nextEpoch, tallyCount, at = read('<dddddH', input)

-- A client that loses a reply sends the script again. KEYS[1] keeps the last reply of this lane
-- of this process until the batch's deadline has passed, and after that the batch is refused.
local clock = call('TIME')
local serverTime = clock[1] * 1000 + floor(clock[2] / 1000)
local stored = call('MGET', unpack(KEYS, 1, tallyCount + 1))
if stored[1] then
  local lastSerial, lastReply = cmsgpack.unpack(stored[1])
  if lastSerial == serial then return lastReply end
  if lastSerial > serial then return { TOO_LATE, serverTime } end
end
if serverTime > deadline then return { TOO_LATE, serverTime } end
local storeTime = givenTime >= 0 and givenTime or serverTime

-- Exact division -----------------------------------------------------------------------------

-- The quotient and remainder of (a * b + add) / divisor. A large product is built bit by bit.
local function divide(a, b, add, divisor)
  local dividend = a * b + add
  if dividend < EXACT_BELOW then
    local whole = floor(dividend / divisor)
    return whole, dividend - whole * divisor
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

-- The charge log. A page is a string of (time, amount) pairs; all but the tail lie in a hash. ---

local function pageId(level, number)
  return level == 0 and number + 1 or -(number * 8 + level)
end

local function itemsAt(t, span)
  return span == 1 and t.length or floor((t.length - 1) / span)
end

local function getPage(t, level, number)
  if level == 0 and number == floor((t.length - 1) / PAGE_ITEMS) then return t.tail end
  local id = pageId(level, number)
  t.pages = t.pages or {}
  t.pages[id] = t.pages[id]
    or call('HGET', t.pagesKey, string.format('%d', id))
    or string.rep('\\0', PAGE_ITEMS * 16)
  return t.pages[id]
end

local function setPage(t, level, number, page)
  local id = pageId(level, number)
  t.pages, t.changed = t.pages or {}, t.changed or {}
  t.pages[id], t.changed[id] = page, true
end

local function withItem(page, slot, time, amount)
  return sub(page, 1, slot * 16) .. pack('<dd', time, amount) .. sub(page, slot * 16 + 17)
end

local function isEmptyPage(page)
  for from = 9, #page, 16 do
    if read('<d', page, from) > 0 then return false end
  end
  return true
end

local function sealTail(t)
  local below, level, span = t.tail, 1, PAGE_ITEMS
  setPage(t, 0, t.length / PAGE_ITEMS - 1, below)
  while t.length % span == 0 and t.length - span >= t.head do
    local item = t.length / span - 1
    local slot, number = item % PAGE_ITEMS, floor(item / PAGE_ITEMS)
    local followsLiveItem = slot > 0 and (item - 1) * span >= t.head
    local page = followsLiveItem and getPage(t, level, number) or string.rep('\\0', PAGE_ITEMS * 16)
    local items, sum = { read('<' .. string.rep('dd', PAGE_ITEMS), below) }, 0
    for index = 2, PAGE_ITEMS * 2, 2 do sum = sum + items[index] end
    below = withItem(page, slot, items[PAGE_ITEMS * 2 - 1], sum)
    setPage(t, level, number, below)
    level, span = level + 1, span * PAGE_ITEMS
  end
  t.tail = ''
end

local function append(t, time, amount)
  if t.length > 0 then
    local last = (t.length - 1) % PAGE_ITEMS
    local lastTime, lastAmount = read('<dd', t.tail, last * 16 + 1)
    if lastTime == time or lastAmount == 0 then
      t.tail = sub(t.tail, 1, last * 16) .. pack('<dd', time, lastAmount + amount)
      return
    end
    if last == PAGE_ITEMS - 1 then sealTail(t) end
  end
  t.tail, t.length = t.tail .. pack('<dd', time, amount), t.length + 1
end

local function reduce(t, index, taken)
  local level, span = 0, 1
  while true do
    local item = floor(index / span)
    if level > 0 and (item * span < t.head or item >= itemsAt(t, span)) then return taken end
    local slot, number = item % PAGE_ITEMS, floor(item / PAGE_ITEMS)
    local page = getPage(t, level, number)
    local time, amount = read('<dd', page, slot * 16 + 1)
    taken = min(taken, amount)
    page = withItem(page, slot, time, amount - taken)
    if level == 0 and number == floor((t.length - 1) / PAGE_ITEMS) then
      t.tail = page
    else
      setPage(t, level, number, page)
    end
    level, span = level + 1, span * PAGE_ITEMS
  end
end

-- Returns the index and time of the entry where it stops, and the sum that it passed.
local function seek(t, cutoff, sum)
  local index, passed, level, span, mayClimb = t.head, 0, 0, 1, true
  while index < t.length do
    local item = index / span
    local first = item % PAGE_ITEMS
    if mayClimb and first == 0 and index + span * PAGE_ITEMS < t.length then
      level, span = level + 1, span * PAGE_ITEMS
    else
      local slot, stop = first, min(PAGE_ITEMS, first + itemsAt(t, span) - item)
      local page = first < stop and getPage(t, level, floor(item / PAGE_ITEMS))
      while slot < stop do
        local time, amount = read('<dd', page, slot * 16 + 1)
        if amount > 0 and time > cutoff and passed + amount >= sum then
          if level == 0 then return index, time, passed end
          break
        end
        passed, slot, index = passed + amount, slot + 1, index + span
      end
      if slot < PAGE_ITEMS and level > 0 then
        level, span, mayClimb = level - 1, span / PAGE_ITEMS, false
      end
    end
  end
  return t.length, (read('<d', t.tail, #t.tail - 15)), passed
end

local function dropThrough(t, cutoff)
  local index, time, passed = seek(t, cutoff, 0)
  if index == t.length then
    t.used = 0
  else
    t.head, t.used, t.oldest = index, t.used - passed, time
  end
end

-- The token bucket's refunds. A debt is a table with used and refilled. --------------------------

local function isLess(a, b)
  return a.used < b.used or (a.used == b.used and a.refilled > b.refilled)
end

local function lowerTo(debt, ceiling)
  if isLess(ceiling, debt) then debt.used, debt.refilled = ceiling.used, ceiling.refilled end
end

local function subtract(debt, amount, window)
  local borrow = debt.refilled < amount.refilled and 1 or 0
  debt.used = max(debt.used - amount.used + borrow, 0)
  debt.refilled = debt.used > 0 and debt.refilled - amount.refilled + borrow * window or 0
end

local function markTrough(t)
  local troughs = t.troughs or {}
  local mark = (#troughs > 0 and troughs[#troughs].mark or 0) + 1
  troughs[#troughs + 1], t.troughs = { mark = mark, used = t.used, refilled = t.refilled }, troughs
  if #troughs > MAX_TROUGHS then
    local closest, smallestGap = 0, NEVER
    for index = 1, #troughs - 1 do
      local gap = troughs[index + 1].used - troughs[index].used
      if gap < smallestGap then closest, smallestGap = index, gap end
    end
    lowerTo(troughs[closest + 1], troughs[closest])
    table.remove(troughs, closest)
  end
  return mark
end

local function giveBackToBucket(t, claim)
  local troughs, own = t.troughs, 0
  for index = #troughs, 1, -1 do
    lowerTo(troughs[index], t)
    if troughs[index].mark >= claim.mark then own = index end
  end
  local unrefilled = { used = 0, refilled = 0 }
  if claim.time >= t.rateSince then
    local tokens, rest = divide(t.time - claim.time, max(t.limit, 1), 0, t.window)
    unrefilled.used, unrefilled.refilled = claim.amount - tokens, rest
  end
  local refund = { used = claim.cost, refilled = 0 }
  lowerTo(refund, isLess(troughs[own], unrefilled) and unrefilled or troughs[own])
  subtract(t, refund, t.window)
  for later = own, #troughs do subtract(troughs[later], refund, t.window) end
  for earlier = 1, own - 1 do lowerTo(troughs[earlier], troughs[own]) end
end

-- A tally of any algorithm -----------------------------------------------------------------------

local function fallsTo(t, level)
  if t.kind == FIXED then return (floor(t.time / t.window) + 1) * t.window end
  if t.kind == BUCKET then
    local rate = max(t.limit, 1)
    local wait = divide(t.used - level - 1, t.window, t.window - t.refilled + rate - 1, rate)
    return t.time + min(wait, MAX_LIMIT)
  end
  if level == 0 then return t.newest + t.window end
  if t.used - level == 1 then return t.oldest + t.window end
  return select(2, seek(t, -NEVER, t.used - level)) + t.window
end

local function usedAt(t, now)
  local used = t.used
  if now <= t.time or used == 0 then return used end
  if t.kind == FIXED then return now < fallsTo(t) and used or 0 end
  if t.kind == BUCKET then
    local tokens, refilled = divide(now - t.time, max(t.limit, 1), t.refilled, t.window)
    return max(used - tokens, 0), refilled
  end
  local cutoff = now - t.window
  if cutoff < t.oldest then return used end
  return cutoff < t.newest and used - select(3, seek(t, cutoff, 0)) or 0
end

local function empty(t)
  t.used, t.epoch, t.pending = 0, 0, 0
  if t.kind == BUCKET then
    t.refilled, t.rateSince, t.troughs = 0, 0, nil
  elseif t.kind ~= FIXED then
    if t.length > PAGE_ITEMS then t.dropsPages, t.pages, t.changed = true, nil, nil end
    t.head, t.length, t.swept, t.tail = 0, 0, 0, ''
  end
end

local function advance(t, now)
  t.isDirty = true
  if now <= t.time then return end
  if t.used > 0 then
    if t.kind == FIXED then
      t.used = usedAt(t, now)
    elseif t.kind == BUCKET then
      t.used, t.refilled = usedAt(t, now)
    elseif now - t.window >= t.newest then
      t.used = 0
    elseif now - t.window >= t.oldest then
      dropThrough(t, now - t.window)
    end
    if t.used == 0 then empty(t) end
  end
  t.time = now
  if t.blockedUntil <= now then t.blockedUntil = 0 end
end

local function refund(t, claim, now)
  advance(t, now)
  local before = t.used
  if claim.epoch ~= t.epoch or claim.cost == 0 then return 0 end
  if t.kind == FIXED then
    t.used = max(t.used - claim.cost, 0)
  elseif t.kind == BUCKET then
    giveBackToBucket(t, claim)
  elseif claim.mark >= t.head and claim.mark < t.length then
    t.used = t.used - reduce(t, claim.mark, claim.cost)
    if t.used > 0 and claim.time == t.oldest then dropThrough(t, -NEVER) end
    if t.used > 0 and claim.time == t.newest and read('<d', t.tail, #t.tail - 7) == 0 then
      t.newest = select(2, seek(t, -NEVER, t.used))
    end
  end
  if t.used == 0 then empty(t) end
  return before - t.used
end

-- Stored format 1 --------------------------------------------------------------------------------

local function load(value, kind, window, pagesKey)
  local format, time, used, limit, epoch, pending, blockedUntil, skew, from = FORMAT, 0, 0, 0, 0, 0, 0, 0
  if value then
    if value:byte() ~= FORMAT then error('a key has the unknown stored format ' .. value:byte()) end
    format, time, used, limit, epoch, pending, blockedUntil, skew, from = read('<Bddddddd', value)
  end
  local t
  if kind == FIXED or kind == BUCKET then
    t = { kind = kind, window = window, time = time, used = used, limit = limit, epoch = epoch,
      pending = pending, blockedUntil = blockedUntil, skew = skew, refilled = 0, rateSince = 0 }
    if value and kind == BUCKET then
      t.refilled, t.rateSince, from = read('<dd', value, from)
      for start = from, #value, 24 do
        local mark, troughUsed, refilled = read('<ddd', value, start)
        t.troughs = t.troughs or {}
        t.troughs[#t.troughs + 1] = { mark = mark, used = troughUsed, refilled = refilled }
      end
    end
  else
    local head, length, oldest, newest, swept = 0, 0, 0, 0, 0
    if value then head, length, oldest, newest, swept, from = read('<ddddd', value, from) end
    t = { kind = kind, window = window, time = time, used = used, limit = limit, epoch = epoch,
      pending = pending, blockedUntil = blockedUntil, skew = skew, head = head, length = length,
      oldest = oldest, newest = newest, swept = swept, tail = value and sub(value, from) or '',
      pagesKey = pagesKey }
  end
  -- The server's clock stepped back. The key's own time goes on from its last write.
  if givenTime < 0 and time > storeTime + skew + STEP_TOLERANCE then
    t.skew, t.isDirty = time - storeTime, true
  end
  return t
end

-- Expired pages are deleted a few at a time, which is faster than new ones can be made.
local function savePages(t, ttl)
  for id in pairs(t.changed or {}) do
    local page, field = t.pages[id], string.format('%d', id)
    if isEmptyPage(page) then
      call('HDEL', t.pagesKey, field)
    else
      call('HSET', t.pagesKey, field, page)
    end
  end
  for _ = 1, min(floor(t.head / PAGE_ITEMS) - t.swept, PAGES_SWEPT_PER_WRITE) do
    t.swept = t.swept + 1
    local level, ended = 0, t.swept
    while ended % 1 == 0 do
      call('HDEL', t.pagesKey, string.format('%d', pageId(level, ended - 1)))
      level, ended = level + 1, ended / PAGE_ITEMS
    end
  end
  call('PEXPIRE', t.pagesKey, ttl)
end

local function save(t, key)
  if t.dropsPages then call('UNLINK', t.pagesKey) end
  if t.used == 0 and t.blockedUntil == 0 then return call('UNLINK', key) end
  local expiresAt = max(t.used > 0 and fallsTo(t, 0) or 0, t.blockedUntil)
  local ttl = string.format('%d', max(expiresAt - storeTime - t.skew, 0) + EXPIRY_GRACE)
  local value
  if t.kind == FIXED then
    value = pack('<Bddddddd', FORMAT, t.time, t.used, t.limit, t.epoch, t.pending, t.blockedUntil,
      t.skew)
  elseif t.kind == BUCKET then
    value = pack('<Bddddddddd', FORMAT, t.time, t.used, t.limit, t.epoch, t.pending,
      t.blockedUntil, t.skew, t.refilled, t.rateSince)
    for index = 1, t.troughs and #t.troughs or 0 do
      local trough = t.troughs[index]
      value = value .. pack('<ddd', trough.mark, trough.used, trough.refilled)
    end
  else
    if t.changed or t.length > PAGE_ITEMS and t.swept < floor((t.length - 1) / PAGE_ITEMS) then
      savePages(t, ttl)
    end
    value = pack('<Bdddddddddddd', FORMAT, t.time, t.used, t.limit, t.epoch, t.pending,
      t.blockedUntil, t.skew, t.head, t.length, t.oldest, t.newest, t.swept) .. t.tail
  end
  call('SET', key, value, 'PX', ttl)
end

-- The ledger. A claim is also where its verdict is noted. ----------------------------------------

local function waitOf(t, claim, now)
  local wait = 0
  if claim.cost > claim.limit then return NEVER end
  if usedAt(t, now) + claim.cost > claim.limit then
    wait = t.kind == SLOTS and SLOT_WAIT or fallsTo(t, claim.limit - claim.cost) - now
  end
  return max(wait, t.blockedUntil - now)
end

local function lock(t, now, duration)
  advance(t, now)
  t.blockedUntil = max(t.blockedUntil, now + duration)
  return t.blockedUntil - now
end

-- Returns the amount spent, and the receipt's mark if it issued one.
local function spend(t, claim, cost, now)
  if cost == 0 or claim.take == TAKE_NOTHING then return 0 end
  advance(t, now)
  if t.kind == BUCKET then
    if claim.limit ~= t.limit and t.used > 0 then t.rateSince = t.time end
    for index = 1, t.troughs and #t.troughs or 0 do lowerTo(t.troughs[index], t) end
  elseif t.kind ~= FIXED then
    if t.length == 0 then t.oldest = t.time end
    t.newest = t.time
    append(t, t.time, cost)
  end
  t.used, t.limit = t.used + cost, claim.limit
  if claim.take ~= TAKE_REFUNDABLE then return cost end
  t.pending = min(t.pending + claim.pending, t.used)
  if t.epoch == 0 then t.epoch, nextEpoch = nextEpoch, nextEpoch + 1 end
  return cost, t.kind == FIXED and 0 or t.kind == BUCKET and markTrough(t) or t.length - 1
end

local reply, replyLength = { DONE, serverTime }, 2

local function report(t, claim, now, wait, amount, mark)
  local used, blockedFor, inUseFor = usedAt(t, now), max(t.blockedUntil - now, 0), 0
  if used > 0 then inUseFor = t.kind == SLOTS and SLOT_WAIT or fallsTo(t, 0) - now end
  local n = replyLength
  reply[n + 1] = wait == NEVER and -1 or wait
  reply[n + 2] = blockedFor > 0 and 0 or max(claim.limit - used, 0)
  reply[n + 3] = max(inUseFor, blockedFor)
  reply[n + 4] = amount
  replyLength = n + 4
  if mark then
    reply[n + 5], reply[n + 6], reply[n + 7], replyLength = t.epoch, mark, t.time, n + 7
  end
  -- A key with nothing to remember starts anew, as it would in the next batch.
  if t.used == 0 and t.blockedUntil == 0 then t.time, t.skew = 0, 0 end
end

local function charge(claims, count)
  local allFit, enforcedFit = true, true
  for index = 1, count do
    local claim = claims[index]
    claim.wait = waitOf(claim.tally, claim, storeTime + claim.tally.skew)
    allFit = allFit and claim.wait == 0
    enforcedFit = enforcedFit and (claim.wait == 0 or claim.dryRun == 1)
  end
  for index = 1, count do
    local claim = claims[index]
    local t, wait, amount, mark = claim.tally, claim.wait, 0, nil
    local now = storeTime + t.skew
    if wait == 0 then
      if allFit or (enforcedFit and claim.dryRun == 0) then
        amount, mark = spend(t, claim, claim.cost, now)
      end
    elseif claim.block > 0 and t.blockedUntil <= now and claim.cost <= claim.limit
      and usedAt(t, now) - t.pending + claim.cost > claim.limit then
      wait = lock(t, now, max(claim.block, wait))
    end
    report(t, claim, now, wait, amount, mark)
  end
end

local function step(operation, claim)
  local t, wait, amount, mark = claim.tally, 0, 0, nil
  local now = storeTime + t.skew
  if operation == PEEK then
    wait = waitOf(t, claim, now)
  elseif operation == OVERRUN then
    amount, mark = spend(t, claim, min(claim.cost, MAX_USED - usedAt(t, now)), now)
  elseif operation == REFUND and claim.epoch == t.epoch then
    t.pending = max(t.pending - claim.pending, 0)
    amount = refund(t, claim, now)
  elseif operation == RENEW and claim.epoch == t.epoch then
    amount, mark = spend(t, claim, refund(t, claim, now), now)
  elseif operation == RESET then
    t.time, t.blockedUntil, t.isDirty = 0, 0, true
    empty(t)
  elseif operation == BLOCK then
    lock(t, now, claim.block)
  end
  report(t, claim, now, wait, amount, mark)
end

-- The batch --------------------------------------------------------------------------------------

local tallies, lastPagesKey = {}, tallyCount + 1
for index = 1, tallyCount do
  local kind, window
  kind, window, at = read('<Bd', input, at)
  if kind == SLIDING or kind == SLOTS then lastPagesKey = lastPagesKey + 1 end
  tallies[index] = load(stored[index + 1], kind, window, KEYS[lastPagesKey])
end

local claims = {}
while at <= #input do
  local operation, count
  operation, count, at = read('<BB', input, at)
  for index = 1, count do
    local claim, tally = claims[index] or {}, nil
    tally, claim.take, claim.dryRun, claim.limit, claim.cost, claim.pending, claim.block, at =
      read('<HBBdddd', input, at)
    if operation == REFUND or operation == RENEW then
      claim.epoch, claim.mark, claim.time, claim.amount, at = read('<dddd', input, at)
    end
    claims[index], claim.tally = claim, tallies[tally]
    if operation ~= CHARGE then step(operation, claim) end
  end
  if operation == CHARGE then charge(claims, count) end
end

local laneTtl = string.format('%d', deadline - serverTime + patience)
call('SET', KEYS[1], cmsgpack.pack(serial, reply), 'PX', laneTtl)
for index = 1, tallyCount do
  if tallies[index].isDirty then save(tallies[index], KEYS[index + 1]) end
end
return reply
`;
