-- A subscription's place in each stream of a topic. Redis's own `lag` is wrong after a trim or a deletion, so a place
-- keeps its own count:
--
--   cursor      the group's last-delivered id, as this script left it
--   position    how many of the entries ever added lie behind the cursor, or were counted as lost
--   open        the group's pending entries
--   added, last the stream's entries-added and last id
--   next        the first entry after the cursor
--   oldest      the first unfinished entry
--   start       the cursor with which the subscription began
--   count       while the position is being worked out: the range still to count, and the position before a seek
--
-- and for the attachment that it names:
--
--   swept       the highest id that it has been handed
--   stranded    the pending entries above that
--   waiting_from  the first entry that it has yet to be handed

local STATE, PLACES, TRIES, LETTERS, REDRIVEN, COPIES, UNBOOKED, MEMBERS = unpack(KEYS, 2, 9)
local GROUP = request.group

-- Entries that one call may count, so that Redis's other clients never wait long.
local counting_allowance = 10000
-- The attachment holds entries that no longer mean what they did, and must be made afresh.
local outdated = false

local function check_fence(attaching)
  local lapsed = request.lease and redis.call('HGET', request.lease.key, 'holder') ~= request.lease.holder
  if lapsed or not attaching and redis.call('HGET', STATE, 'attachment') ~= request.attachment then
    error(redis.error_reply('FENCED the subscription has another owner'))
  end
  if request.account then
    redis.call('HSET', STATE, 'account', request.account)
    redis.call('DEL', UNBOOKED)
  end
end

-- Notes a change to the account. The owner enters it, and the next account that it saves clears the notes.
local function book(note)
  if note.count > 0 then redis.call('RPUSH', UNBOOKED, cjson.encode(note)) end
end

local function is_attached(place)
  return place.attachment ~= nil and place.attachment == request.attachment
end

local function load_place(suffix)
  local saved = redis.call('HGET', PLACES, suffix)
  return saved and cjson.decode(saved), saved
end

local function start_counting(place, cursor, info)
  place.cursor, place.position = cursor, info.added
  if not info.first or not before(cursor, info.last) then return end
  if before(cursor, info.first) then
    place.position = info.added - info.length
  else
    place.count = { after = cursor, through = info.last }
  end
end

local function go_on_counting(stream, place)
  local count = place.count
  while count and counting_allowance > 0 do
    local entries = redis.call('XRANGE', stream, '(' .. count.after, count.through, 'COUNT', 64)
    place.position = place.position - #entries
    for _, entry in ipairs(entries) do
      counting_allowance = counting_allowance - 1 - size_of(entry) / 2048
      count.after = entry[1]
    end
    if #entries < 64 or count.after == count.through then
      if count.skipping_from then book({ kind = 'skipped', count = place.position - count.skipping_from }) end
      place.count, count = nil, nil
    end
  end
end

-- Takes the group as it stands. Whatever lies behind its cursor and is not pending has been someone else's work.
local function adopt(place, group, info)
  outdated = outdated or is_attached(place) and before(group.cursor, place.cursor)
  place.count, place.open = nil, group.pending
  start_counting(place, group.cursor, info)
end

-- `start` is nil for a stream that came after the subscription, whose every entry is therefore due to it.
local function join(stream, info, start)
  local place = { open = 0, added = info.added, last = info.last }
  local group = groups_of(stream)[GROUP]
  if group then
    adopt(place, group, info)
    if start then redis.call('HSET', STATE, 'adopted', 1) end
  else
    start_counting(place, start == 'latest' and info.last or '0-0', info)
    if not start then place.position = 0 end
    place.start = place.cursor
    redis.call('XGROUP', 'CREATE', stream, GROUP, place.cursor)
  end
  return place
end

local function lose_stream(suffix, place, seen)
  local newer = seen and seen.added > place.added and seen or place
  local count = place.open + (place.count and 0 or newer.added - place.position)
  book({ kind = 'lost', count = count, suffix = suffix, first = place.oldest, after = place.cursor, last = newer.last })
  outdated = outdated or is_attached(place) and place.open > 0
end

-- Counts unread entries that are gone. Until the group has caught up, that is a lower bound.
local function count_losses(stream, suffix, place, info)
  local first_lost = place.next
  place.next = id_after(stream, place.cursor)
  local lost = info.added - place.position - (place.next and info.length or 0)
  if lost <= 0 or place.count then return end
  local group = groups_of(stream)[GROUP]
  if group.cursor ~= place.cursor then return adopt(place, group, info) end
  book({
    kind = 'lost', count = lost, suffix = suffix, after = place.cursor, before = place.next,
    first = first_lost ~= place.next and first_lost or nil, last = not place.next and info.last or nil,
  })
  place.position = place.position + lost
end

-- Brings a place up to date with its stream. `seen` is the stream as the owner last saw it.
local function locate(suffix, seen)
  local stream = stream_of(suffix)
  local info, place = measure(stream), load_place(suffix)
  local summary = info and place and redis.pcall('XPENDING', stream, GROUP)
  if summary and summary.err and not summary.err:find('NOGROUP') then error(summary) end
  if place and (is_replaced(place, info) or summary.err and (not info.first or before(place.last, info.first))) then
    lose_stream(suffix, place, seen)
    place = nil
  end
  if not info then
    redis.call('HDEL', PLACES, suffix)
    return nil
  end
  if not place then
    place = join(stream, info)
  elseif summary.err then
    -- Someone destroyed the group, and with it the record of what is unfinished: everything goes again.
    outdated = outdated or is_attached(place) and place.open > 0
    place = join(stream, info, 'earliest')
  else
    place.open = summary[1]
    local group = not is_attached(place) and groups_of(stream)[GROUP]
    if group and group.cursor ~= place.cursor then adopt(place, group, info) end
  end
  if not is_attached(place) then
    place.attachment, place.swept, place.stranded = request.attachment, '0-0', place.open
  end
  go_on_counting(stream, place)
  count_losses(stream, suffix, place, info)
  place.added, place.last = info.added, info.last
  return place, info
end

local function pending_after(stream, place, count)
  if place.open == 0 or not before(place.swept, place.cursor) then return {} end
  return redis.call('XPENDING', stream, GROUP, '(' .. place.swept, place.cursor, count)
end

local function save_place(suffix, place)
  local stream = stream_of(suffix)
  local stranded = place.swept and pending_after(stream, place, 1)[1]
  place.stranded = stranded and math.max(place.stranded, 1) or 0
  place.waiting_from = stranded and stranded[1] or id_after(stream, place.cursor)
  place.oldest = place.open > 0 and redis.call('XPENDING', stream, GROUP)[2] or place.waiting_from
  local encoded = cjson.encode(place)
  if encoded ~= select(2, load_place(suffix)) then redis.call('HSET', PLACES, suffix, encoded) end
end

