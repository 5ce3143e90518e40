import { MAX_USED, STEP_TOLERANCE_MS } from '../account.js';
import { SLOT_WAIT_MS } from '../claim.js';
import { READ_KEYS } from './key-reading.js';
import { BUCKET_FUNCTIONS, TOKEN_BUCKET } from './script-bucket.js';
import { FIXED_WINDOW, QUOTA, TAKE_ALERT } from './script-counters.js';
import { CLOSE_BOOKS, HOLD, HOLD_FUNCTIONS, OPEN_HOLDS, TAKE_HOLD } from './script-holds.js';
import { EXPIRY_MARGIN_MS, FORMAT, type KindScript } from './script-kind.js';
import {
  BLANK_PAGE,
  CLOSE_PAGES,
  LOG_CONSTANTS,
  LOG_FUNCTIONS,
  SLIDING_WINDOW,
  WRITE_PAGES,
} from './script-log.js';
import { SIGNS } from './reply.js';
import { CANCELS, ENVELOPE, KINDS, PERIOD, REST, ROLES, STEP, STEPS, TAKES } from './wire.js';

/** An expiry is rounded up to this, so it stays as it is on most writes. */
const EXPIRY_STEP_MS = 4096;

const KIND_SCRIPTS = [SLIDING_WINDOW, FIXED_WINDOW, QUOTA, TOKEN_BUCKET];

/** Runs the piece of the open key's kind. */
function byKind(piece: (kind: KindScript) => string): string {
  return `if ${KIND_SCRIPTS.map((kind) => `${kind.is} then\n${piece(kind)}\n`).join('elseif ')}end`;
}

const CODES = { ...STEPS, ...KINDS, ...TAKES, ...ROLES, ...SIGNS };

/** The script's named numbers. A code is there under its name in capitals. */
const CONSTANTS = new Map<string, number | string>([
  ...Object.entries(CODES).map(
    ([name, code]) => [name.replaceAll(/[A-Z]/g, '_$&').toUpperCase(), code] as const,
  ),
  ...Object.entries({ ...LOG_CONSTANTS, SLOT_WAIT_MS, MAX_USED, CANCELS }),
  // Too large for a double, and so infinity.
  ['NEVER', '1e999'],
]);

/** Writes each constant in place of its name, since Lua would set up a variable on every run. */
function withConstants(lua: string): string {
  return lua.replaceAll(/\b[A-Z_]{3,}\b/g, (name) => String(CONSTANTS.get(name) ?? name));
}

const READ_STEP = /* lua */ `
  local ${STEP.names}, from = read(${STEP.format}, input, at)
  local ${REST.names}, ${PERIOD.names}, releasesAt = 0, 0, claimLimit
  at = from
  if hasRest == 1 then ${REST.names}, at = read(${REST.format}, input, at) end
  if wantedKind == QUOTA then
    ${PERIOD.names}, releasesAt = read(${PERIOD.format}, input, at)
    at = releasesAt + releaseCount * ${HOLD.bytes}
    if storeTime < periodStart or storeTime >= periodEnd then return end
  end`;

const CLOSE_KEY = /* lua */ `
  local patch = false
  if keepUntil > 0 then
    local expiry = serverTime + (keepUntil > now and keepUntil - now or 0) + ${EXPIRY_MARGIN_MS}
    if expiry < NEVER then expiry = expiry + -expiry % ${EXPIRY_STEP_MS} end
    if length > PAGE_ITEMS then ${CLOSE_PAGES} end
    local stored, hasMoved = values[position], expiry ~= expiresAt
    expiresAt, storedFormat = expiry, ${FORMAT}
    ${byKind(({ fields }) => `patch = pack(${fields.format}, ${fields.names})`)}
    if more ~= '' then patch = more .. patch end
    offsets[position] = stored and kept + #patch >= #stored and kept
    if hasMoved or not offsets[position] then expiries[position] = expiry end
  end
  patches[position] = patch`;

const READ_TALLY = /* lua */ `
  ${byKind(
    ({ fields, isSound, open }) => /* lua */ `
      kept = #value - ${fields.bytes}
      if kept < 0 then reject(value) end
      ${fields.names} = read(${fields.format}, value, kept + 1)
      if not (storedFormat == ${FORMAT} and ${isSound} and used >= 0) then reject(value) end
      ${open}`,
  )}`;

const OPEN_KEY = /* lua */ `
  position, pagesPosition, kind, window = wanted, wantedPages, wantedKind, wantedWindow
  value, kept, more, length, isChanged, hasStoredTail = values[position], 0, '', 0, false, false
  local patch = patches[position]
  if operation == RESET then
    value, isChanged = false, true
  elseif patch ~= nil then
    local offset = offsets[position]
    value = patch and offset and value:sub(1, offset) .. patch or patch
  elseif not value then
    -- To MGET a key of another type is absent. Writing no bytes tells them apart, and makes no key.
    probe('SETRANGE', KEYS[position], '0', '')
  end
  if value then
    ${READ_TALLY}
    -- The server's clock stepped back. The key's time goes on from its last write.
    if givenTime < 0 and time > storeTime + skew + ${STEP_TOLERANCE_MS} then
      skew, isChanged = time - storeTime, true
    end
    storedEpoch, now = epoch, storeTime + skew
    ${byKind(({ age }) => age)}
    if now > time then
      time = now
      if blockedUntil <= now then blockedUntil = 0 end
    end
  else
    value, time, now, used, limit, blockedUntil, skew = '', storeTime, storeTime, 0, 0, 0, 0
    epoch, storedEpoch, index, chargedAt, keptUntil, expiresAt = 0, 0, 0, 0, 0, nil
  end`;

const GIVE_BACK = /* lua */ `
  if operation == REFUND or operation == RENEW then
    -- Ageing may have ended the epoch, but until a write that is not what is stored.
    if receiptEpoch == (isChanged and epoch or storedEpoch) then
      local before = used
      isChanged = true
      if operation == REFUND and claimPending > 0 then pending = math.max(pending - claimPending, 0) end
      if used > 0 and cost > 0 then ${byKind(({ giveBack }) => giveBack)} end
      amount = before - used
    end
  elseif operation == CREDIT and used > 0 then
    local isTooOld
    ${byKind(({ hasMovedPast }) => `isTooOld = ${hasMovedPast}`)}
    if not isTooOld then
      amount, isChanged = math.min(cost, used), true
      if amount == used then used = 0 elseif amount > 0 then ${byKind(({ forgive }) => forgive)} end
      pending = math.min(pending, used)
    end
  end
  if used == 0 then
    epoch, pending = 0, 0
    ${byKind(({ empty }) => empty)}
  end`;

const WORK_OUT_WAIT = /* lua */ `
  local excess = used + held + cost - claimLimit
  if ticket then
    wait = ticket.isSettled and NEVER or 0
  elseif cost > claimLimit then
    wait = NEVER
  elseif excess > 0 and (kind == SLOTS or excess <= leased) then
    wait = SLOT_WAIT_MS
  elseif excess > 0 then
    ${byKind(({ fallsBy }) => `wait = ${fallsBy} - now`)}
  end
  if wait < blockedUntil - now then wait = blockedUntil - now end`;

const DECIDE = /* lua */ `
  if role == MARKER then
    isMarked = wait > 0
  elseif role >= ENFORCED then
    if jointCall ~= callNumber then jointCall, allFit, enforcedFit = callNumber, true, true end
    if wait > 0 then allFit, enforcedFit = false, enforcedFit and role == DRY_RUN end
  end
  if operation == CHARGE and wait == 0 then
    if role < ENFORCED or allFit or role == ENFORCED and enforcedFit then toSpend = cost end
  elseif operation == CHARGE then
    if block > 0 and cost <= claimLimit and not isRepeat and blockedUntil <= now and used - pending + cost > claimLimit then
      blockedUntil, isChanged = now + math.max(block, wait < NEVER and wait or 0), true
      wait = math.max(block, wait)
    end
  elseif operation == OVERRUN then
    toSpend = cost
  elseif operation == RENEW then
    toSpend, amount = amount, 0
  elseif operation == BLOCK then
    blockedUntil, isChanged = math.max(blockedUntil, now + block), true
  elseif operation == UNBLOCK and blockedUntil > now then
    blockedUntil, isChanged = 0, true
  elseif operation == ALERT and kind == QUOTA and used > 0 and used >= cost then
    ${TAKE_ALERT}
  end`;

const SPEND = /* lua */ `
  if take == REFUNDABLE and kind == QUOTA then
    ${TAKE_HOLD}
    toSpend = 0
  end
  if toSpend > MAX_USED - used then toSpend = MAX_USED - used end
  if toSpend > 0 and take ~= NOTHING then
    ${byKind(({ record }) => record)}
    amount, used, isChanged = toSpend, used + toSpend, true
    if take == REFUNDABLE then
      if claimPending > 0 then pending = math.min(pending + claimPending, used) end
      if epoch == 0 then epoch, nextEpoch = nextEpoch, nextEpoch + 1 end
      ${byKind(({ mark }) => `mark = ${mark}`)}
    end
  end`;

const REPORT = /* lua */ `
  local n = replyLength
  if wait > 0 or amount ~= cost or blockedUntil > now then
    reply[n + 1] = HAS_OUTCOME
    reply[n + 2] = wait < NEVER and wait or ENDLESS
    reply[n + 3] = amount
    reply[n + 4] = blockedUntil > now and blockedUntil - now or 0
    n = n + 4
  end
  if isRepeat or periodIndex and used > 0 and index > periodIndex then
    reply[n + 1] = HAS_NOTES
    reply[n + 2] = isRepeat and 1 or 0
    reply[n + 3] = periodIndex and used > 0 and index - periodIndex or 0
    n = n + 3
  end
  if held > 0 or stamp then
    reply[n + 1] = HAS_HOLDS
    reply[n + 2] = held
    reply[n + 3] = leased
    reply[n + 4] = stamp or 0
    n = n + 4
  end
  reply[n + 1] = used
  reply[n + 2] = used == 0 and 0 or kind == SLOTS and SLOT_WAIT_MS or freeAt < NEVER and freeAt - now or ENDLESS
  replyLength = n + 2
  if mark then
    reply[n + 3] = epoch
    reply[n + 4] = mark
    reply[n + 5] = time
    replyLength = n + 5
  end`;

/** One step for each claim, as `wire.ts` writes them, and then one to end. */
const STEP_LOOP = /* lua */ `
while true do repeat
  ${READ_STEP}
  -- Leaving the inner loop goes on to the next step.
  if faults[callNumber] then break end

  -- Each claim on a quota brings its own calendar.
  if wanted ~= position or kind == QUOTA or operation == RESET then
    if isChanged then ${CLOSE_KEY} end
    if operation == END then
      ${CLOSE_BOOKS}
      return reply, patches, offsets, expiries, books
    end
    suspect = callNumber
    ${OPEN_KEY}
  else
    suspect = callNumber
  end

  -- The stamp is when a hold that was taken lapses, or when a repeated settle was first made.
  local wait, amount, toSpend, freeAt, held, leased, isRepeat, mark, ticket, stamp = 0, 0, 0, 0, 0, 0
  if role == MARKED and isMarked then operation, isRepeat = READ, true end
  if kind == QUOTA then
    ${OPEN_HOLDS}
    if chargeTime and operation == OVERRUN and ${QUOTA.hasMovedPast} then operation = READ end
  end
  if operation > OVERRUN or used == 0 then ${GIVE_BACK} end
  if operation <= PEEK then ${WORK_OUT_WAIT} end
  ${DECIDE}
  ${SPEND}

  if used > 0 then ${byKind(({ freeAt }) => `freeAt = ${freeAt}`)} end
  if operation ~= CHECK then ${REPORT} end
  keepUntil = kind == QUOTA and keptUntil > 0 and keptUntil + skew or freeAt
  if keepUntil < blockedUntil then keepUntil = blockedUntil end
  -- A key with nothing to remember starts anew, as it would in the next batch.
  if keepUntil == 0 and isChanged then time, skew, now = storeTime, 0, storeTime end
until true end`;

/**
 * Carries out a batch of operations inside Redis. It restates `ledger.ts` and the algorithms in
 * `core/algorithms`, and their comments give the reasons. `wire.ts` writes its arguments, and
 * `reply.ts` reads its reply. It uses nothing newer than Redis 6.0.
 *
 * It reads and computes first and writes last, so an error leaves nothing half done. A server that
 * is out of memory refuses only a script's first write, and only one that can take memory, so the
 * first is the lane's `SET`.
 *
 * Its shape is for speed. Lua makes every function anew on each run, so what most calls need is
 * one loop, and the rest is inside functions that run on first use. Like a `TallyTable` it has one
 * key open at a time, in local variables. And since a string costs time for each of its bytes, a
 * tally is read and written from its end, and the older entries before that are left where they are.
 */
export const SCRIPT = withConstants(/* lua */ `redis.replicate_commands()
local call, format = redis.call, string.format
${BLANK_PAGE}

local ${ENVELOPE.names}, firstStep = struct.unpack(${ENVELOPE.format}, ARGV[1])

-- A client that loses a reply sends the script again. Its lane keeps the last reply until the
-- batch's deadline has passed, and after that the batch is refused. A reply that holds nothing but
-- the time is a refusal.
local clock = call('TIME')
local serverTime = clock[1] * 1000 + math.floor(clock[2] / 1000)
local lane = keyCount + 1
${READ_KEYS}
if values[lane] then
  local _, lastSerial = cmsgpack.unpack_one(values[lane])
  if lastSerial == serial then return (select(2, cmsgpack.unpack(values[lane]))) end
  if lastSerial > serial then return { serverTime } end
end
if serverTime > deadline then return { serverTime } end

-- Why each call that is left out failed, the call to blame for an error now, and a server's refusal.
local faults, suspect, refusal = {}, nil, nil

local function reject(value)
  local last = value:byte(-1) or ${FORMAT}
  error(last == ${FORMAT} and 'a key is not in a stored format of this package'
    or 'a key is damaged, or has the unknown stored format ' .. last, 0)
end

-- Runs a command that changes nothing, on a key that may be of another type.
local function probe(...)
  local result = redis.pcall(...)
  if type(result) ~= 'table' or not result.err then return result end
  if not result.err:find('WRONGTYPE', 1, true) then refusal = result end
  error('a key holds another type of value', 0)
end

-- Returns the reply and what is to be written, or nothing if a quota was sent the wrong period.
local function decide(input, at, nextEpoch, values, faults, serverTime, givenTime, reply, replyLength)
  local pack, read, floor, storeTime = struct.pack, struct.unpack, math.floor, reply[2]

  -- What is to be written, by position in KEYS. A patch is the end of a value from its offset on, or
  -- the whole value if there is no offset, or false to delete it. An expiry is noted if it has moved.
  local patches, offsets, expiries, books = {}, {}, {}, {}

  -- The open key: its positions in KEYS, its window, its own time, and its tally, brought up to then.
  local position, pagesPosition, kind, window, now, isChanged, storedEpoch, keepUntil
  local ${[...new Set(KIND_SCRIPTS.flatMap(({ fields }) => fields.names.split(', ')))].join(', ')}
  -- What goes before those fields: the first bytes of the value, as many as are kept, then more.
  local value, kept, more
  -- Set only while a log's last page lies whole at the start of the stored value: more is empty, and
  -- the bytes after those kept are lastTime and lastAmount, which come first among its fields.
  local hasStoredTail
  -- What the earlier steps of a call found.
  local jointCall, allFit, enforcedFit, isMarked

  ${LOG_FUNCTIONS}
  ${BUCKET_FUNCTIONS}
  ${HOLD_FUNCTIONS}
  ${STEP_LOOP}
end

-- A call whose key cannot be read is left out, and the rest are decided again from the start.
local reply, patches, offsets, expiries, books
while true do
  local start, isDone = { serverTime, givenTime >= 0 and givenTime or serverTime, nil, nil }, nil
  local length = 2
  if suspect then
    for callNumber, reason in pairs(faults) do
      start[length + 1], start[length + 2], start[length + 3] = HAS_FAULT, callNumber, reason
      length = length + 3
    end
  end
  isDone, reply, patches, offsets, expiries, books =
    pcall(decide, ARGV[1], firstStep, firstEpoch, values, faults, serverTime, givenTime, start, length)
  if isDone then break end
  if refusal then return refusal end
  if not suspect or faults[suspect] then error(reply) end
  faults[suspect] = tostring(reply)
end
if not reply then return { serverTime } end

call('SET', KEYS[lane], cmsgpack.pack(serial, reply), 'PX', format('%d', ARGV[2] - serverTime))
for each = 1, keyCount do
  local key, patch, offset, expiry, book = KEYS[each], patches[each], offsets[each], expiries[each], books[each]
  if patch == false then
    call('UNLINK', key)
  elseif expiry == NEVER then
    call('SET', key, patch)
  elseif offset then
    call('SETRANGE', key, offset == 0 and '0' or format('%d', offset), patch)
    if expiry then call('PEXPIREAT', key, format('%d', expiry)) end
  elseif patch then
    call('SET', key, patch, 'PX', format('%d', expiry - serverTime))
  end
  if book and patch ~= nil then ${WRITE_PAGES} end
end
return reply
`);
