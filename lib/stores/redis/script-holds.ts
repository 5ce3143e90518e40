import { MAX_USED } from '../account.js';
import { EXACT_ENDS, HOLD_LEASE_MS, HOLD_LEASE_STEP_MS, STEPS_PER_HOLD } from '../holds/book.js';
import { ID_WINDOW_MS } from '../holds/ticket.js';
import { doubles, EXPIRY_MARGIN_MS, FORMAT, Layout } from './script-kind.js';

/** A sum in a book, or a hold to release. Its `ending` is its `until`, or minus that if it has an id. */
export const HOLD = new Layout(doubles('ending', 'sum'));

const TICKET = new Layout({
  ...doubles('isSettled', 'ticketTime', 'ticketEnd', 'ticketAmount'),
  ticketFormat: 'B',
});

/**
 * Restates `QuotaAccount`'s start of a step, and its `release`. A key with no holds and a claim that
 * has none skip it. It sets `held` and `leased`, and for an id that is known `ticket` and `isRepeat`.
 */
export const OPEN_HOLDS = /* lua */ `
  if values[bookAt] or ticketAt > 0 or releasesAt < at or operation == RESET or holdBooks and holdBooks[bookAt] then
    local book = holds().open(bookAt, operation == RESET)
    for from = releasesAt, at - 1, ${HOLD.bytes} do
      local ${HOLD.names} = read(${HOLD.format}, input, from)
      holdFunctions.add(book, ending, -sum)
    end
    if ticketAt > 0 then
      ticket = holdFunctions.openTicket(ticketAt)
      if operation <= PEEK then
        isRepeat = ticket and true
      elseif ticket and ticket.isSettled then
        operation, isRepeat, amount, stamp = READ, true, ticket.amount, ticket.time
      else
        if ticket then holdFunctions.add(book, -ticket.ending, -ticket.amount) end
        if holdFor ~= CANCELS then
          holdFunctions.saveTicket(ticketAt, 1, storeTime + ${ID_WINDOW_MS}, cost)
        elseif ticket then
          patches[ticketAt] = false
        end
      end
    end
    held, leased = book.held, book.leased
  end`;

/** Restates `QuotaAccount.hold`. */
export const TAKE_HOLD = /* lua */ `
  if toSpend > ${MAX_USED} - held then toSpend = ${MAX_USED} - held end
  if toSpend > 0 and not isRepeat then
    local book = holds().open(bookAt)
    if ticketAt > 0 then
      local ending = holdFunctions.endOf(book, holdFor)
      holdFunctions.add(book, -ending, toSpend)
      holdFunctions.saveTicket(ticketAt, 0, ending, toSpend)
    else
      stamp = storeTime + ${HOLD_LEASE_MS} + -(storeTime + ${HOLD_LEASE_MS}) % ${HOLD_LEASE_STEP_MS}
      holdFunctions.add(book, stamp, toSpend)
    end
    amount, held, leased = toSpend, book.held, book.leased
  end`;

/** Turns the books that were changed into patches. */
export const CLOSE_BOOKS = 'if holdBooks then holdFunctions.close() end';

/** The functions that those call. They restate `Book` and `Ticket`. */
export const HOLD_FUNCTIONS = /* lua */ `
-- A book is a list of endings, each followed by its sum. It is read once in a batch, without what has lapsed.
local holdBooks, holdFunctions
local function holds()
  if holdFunctions then return holdFunctions end
  holdBooks, holdFunctions = {}, {}

  local function keepUntil(at, patch, ending)
    patches[at], expiries[at] = patch, serverTime + ending - storeTime + ${EXPIRY_MARGIN_MS}
  end

  function holdFunctions.open(at, isReset)
    local book, stored = holdBooks[at], values[at]
    if not book then
      book = { held = 0, leased = 0, at = at, isChanged = false }
      if stored and (#stored % ${HOLD.bytes} ~= 1 or stored:byte(-1) ~= ${FORMAT}) then
        if not isReset then reject(stored) end
        stored = false
      end
      for from = 1, stored and #stored - 1 or 0, ${HOLD.bytes} do
        local ${HOLD.names} = read(${HOLD.format}, stored, from)
        if ending > storeTime or -ending > storeTime then
          local size = #book
          book[size + 1], book[size + 2], book.held = ending, sum, book.held + sum
          if ending > 0 then book.leased = book.leased + sum end
        end
      end
      holdBooks[at] = book
    end
    if isReset then book.isChanged = true end
    return book
  end

  function holdFunctions.add(book, ending, change)
    if not book.isChanged and not values[book.at] then probe('SETRANGE', KEYS[book.at], '0', '') end
    local at = 1
    while book[at] and book[at] ~= ending do at = at + 2 end
    local sum = book[at + 1] or 0
    if change < -sum then change = -sum end
    book[at], book[at + 1], book.held, book.isChanged = ending, sum + change, book.held + change, true
    if ending > 0 then book.leased = book.leased + change end
  end

  function holdFunctions.endOf(book, holdFor)
    local ends, step, ending = 0, 1, storeTime + holdFor
    for at = 1, #book, 2 do
      if book[at] < 0 and book[at + 1] > 0 then ends = ends + 1 end
    end
    while ends >= ${EXACT_ENDS} and step * ${2 * STEPS_PER_HOLD} <= holdFor do step = step * 2 end
    return ending + -ending % step
  end

  -- Returns nothing for an id that is not known, or no longer.
  function holdFunctions.openTicket(at)
    local stored = patches[at]
    if stored == nil then stored = values[at] or probe('SETRANGE', KEYS[at], '0', '') and false end
    if not stored then return end
    local before = #stored - ${TICKET.bytes}
    if before < 0 or before % ${HOLD.bytes} ~= 0 or stored:byte(-1) ~= ${FORMAT} then reject(stored) end
    local ${TICKET.names} = read(${TICKET.format}, stored, before + 1)
    if ticketEnd <= storeTime then return end
    return { isSettled = isSettled == 1, time = ticketTime, ending = ticketEnd, amount = ticketAmount }
  end

  function holdFunctions.saveTicket(at, isSettled, ending, amount)
    keepUntil(at, pack(${TICKET.format}, isSettled, storeTime, ending, amount, ${FORMAT}), ending)
  end

  function holdFunctions.close()
    for at, book in pairs(holdBooks) do
      if book.isChanged and book.held > 0 then
        local parts, last = {}, 0
        for from = 1, #book, 2 do
          if book[from + 1] > 0 then
            parts[#parts + 1] = pack(${HOLD.format}, book[from], book[from + 1])
            last = math.max(last, book[from], -book[from])
          end
        end
        keepUntil(at, table.concat(parts) .. '\\${FORMAT}', last)
      elseif book.isChanged then
        patches[at] = false
      end
    end
  end

  return holdFunctions
end
`;
