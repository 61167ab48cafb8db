-- A subscription's progress in each stream of a topic. Redis's own `lag` is wrong after a trim or a deletion, so this
-- keeps its own count:
--
--   cursor      the group's last-delivered id, as this script left it
--   position    how many of the entries ever added lie behind the cursor, or were counted as lost
--   open        the entries read and not finished: the group's pending ones, and any that left that list while held
--   added, last the stream's entries-added and last id
--   next        the first entry after the cursor
--   oldest      the first unfinished entry
--   start       the cursor with which the subscription began
--   tag         the stream's, from `naming.lua`
--   count       while the position is being worked out: the range still to count, and the position before a seek
--
-- and for the attachment that it names:
--
--   swept       the highest id that it has been handed
--   stranded    the pending entries above that
--   waiting_from  the first entry that it has yet to be handed

local STATE, PROGRESS, TRIES, LETTERS, REDRIVEN, COPIES, ADJUSTMENTS = unpack(KEYS, 2, 8)
local GROUP = request.group

-- Entries that one call may count, so that Redis's other clients never wait long.
local counting_allowance = 10000
-- The attachment holds entries that no longer mean what they did, and must be made afresh.
local outdated = false

local function fenced()
  error(redis.error_reply('FENCED the subscription has another owner'))
end

local function check_lease()
  if request.lease and redis.call('HGET', request.lease.key, 'holder') ~= request.lease.holder then fenced() end
end

-- Leaves the revision as the owner knows it, so that its next attachment makes up for what is missing.
local function rolled_back(revision)
  if revision then redis.call('HSET', STATE, 'revision', whole(revision)) end
  error(redis.error_reply('LOST some of its data is gone'))
end

-- The revision rises with each call of an owner, so one that is behind the owner's shows that Redis has lost writes.
local function check_fence()
  local attachment, revision = unpack(redis.call('HMGET', STATE, 'attachment', 'revision'))
  if (tonumber(revision) or 0) < request.revision then rolled_back() end
  check_lease()
  if attachment ~= request.attachment then fenced() end
  redis.call('HSET', STATE, 'revision', whole(request.revision + 1))
  if request.totals then
    redis.call('HSET', STATE, 'account', request.totals)
    redis.call('DEL', ADJUSTMENTS)
  end
end

-- Records an adjustment to the totals. The owner applies it, and saving the totals next clears the list.
local function adjust(adjustment)
  if adjustment.count > 0 then redis.call('RPUSH', ADJUSTMENTS, cjson.encode(adjustment)) end
end

local function is_attached(progress)
  return progress.attachment ~= nil and progress.attachment == request.attachment
end

local function load_progress(suffix)
  local saved = redis.call('HGET', PROGRESS, suffix)
  return saved and cjson.decode(saved), saved
end

local function start_counting(progress, cursor, info)
  progress.cursor, progress.position = cursor, info.added
  if not info.first or not before(cursor, info.last) then return end
  if before(cursor, info.first) then
    progress.position = info.added - info.length
  else
    progress.count = { after = cursor, through = info.last }
  end
end

local function go_on_counting(stream, progress)
  local count = progress.count
  while count and counting_allowance > 0 do
    local entries = redis.call('XRANGE', stream, '(' .. count.after, count.through, 'COUNT', 64)
    progress.position = progress.position - #entries
    for _, entry in ipairs(entries) do
      counting_allowance = counting_allowance - 1 - size_of(entry) / 2048
      count.after = entry[1]
    end
    if #entries < 64 or count.after == count.through then
      if count.skipping_from then adjust({ kind = 'skipped', count = progress.position - count.skipping_from }) end
      progress.count, count = nil, nil
    end
  end
end

-- Takes the group as it stands. Whatever lies behind its cursor and is not pending has been someone else's work.
local function adopt(progress, group, info)
  outdated = outdated or is_attached(progress) and before(group.cursor, progress.cursor)
  progress.count, progress.open = nil, group.pending
  start_counting(progress, group.cursor, info)
end

-- `start` is nil for a stream that came after the subscription, whose every entry is therefore due to it.
local function join(stream, info, start)
  local progress = { open = 0, added = info.added, last = info.last }
  local group = groups_of(stream)[GROUP]
  if group then
    adopt(progress, group, info)
    if start then redis.call('HSET', STATE, 'adopted', 1) end
  else
    start_counting(progress, start == 'latest' and info.last or '0-0', info)
    if not start then progress.position = 0 end
    progress.start = progress.cursor
    redis.call('XGROUP', 'CREATE', stream, GROUP, progress.cursor)
  end
  return progress
end

local function lose_stream(suffix, progress, seen)
  local newer = seen and seen.added > progress.added and seen or progress
  local count = progress.open + (progress.count and 0 or newer.added - progress.position)
  adjust({ kind = 'lost', count = count, suffix = suffix, first = progress.oldest, after = progress.cursor, last = newer.last })
  outdated = outdated or is_attached(progress) and progress.open > 0
end

-- Counts unread entries that are gone. Until the group has caught up, that is a lower bound.
local function count_losses(stream, suffix, progress, info)
  local first_lost = progress.next
  progress.next = id_after(stream, progress.cursor)
  local lost = info.added - progress.position - (progress.next and info.length or 0)
  if lost <= 0 or progress.count then return end
  local group = groups_of(stream)[GROUP]
  if group.cursor ~= progress.cursor then return adopt(progress, group, info) end
  adjust({
    kind = 'lost', count = lost, suffix = suffix, after = progress.cursor, before = progress.next,
    first = first_lost ~= progress.next and first_lost or nil, last = not progress.next and info.last or nil,
  })
  progress.position = progress.position + lost
end

-- Gives up `count` open entries that have left the pending list. `XTRIM ... DELREF` does that to what it removes. If no
-- open entry has been removed, they were acknowledged by another consumer of the group.
local function count_unlisted(suffix, progress, count)
  if count <= 0 then return end
  local info, oldest = measure(stream_of(suffix)), progress.oldest
  if oldest and (not info.first or before(oldest, info.first) or not before(info.deleted, oldest)) then
    adjust({ kind = 'lost', count = count, suffix = suffix, first = oldest, last = progress.cursor })
  end
  progress.open, progress.stranded = progress.open - count, math.max(progress.stranded - count, 0)
end

local function lose_stranded(suffix, progress, ids)
  local handles = {}
  for index, id in ipairs(ids) do handles[index] = id .. suffix end
  call_with(ids, 'XACK', stream_of(suffix), GROUP)
  call_with(handles, 'HDEL', TRIES)
  adjust({ kind = 'lost', count = #ids, suffix = suffix, first = ids[1], last = ids[#ids] })
  progress.open, progress.stranded = progress.open - #ids, math.max(progress.stranded - #ids, 0)
end

-- Trimming leaves entries on the pending list. Those that no one has a copy of are counted without waiting for a read.
local function count_trimmed(stream, suffix, progress, info)
  if info.first and not before(progress.swept, info.first) then return end
  while progress.stranded > 0 and counting_allowance > 0 do
    local ids = {}
    local trimmed = redis.call('XPENDING', stream, GROUP, '(' .. progress.swept, info.first and '(' .. info.first or '+', 1000)
    for index, pending in ipairs(trimmed) do ids[index] = pending[1] end
    if #ids == 0 then return end
    lose_stranded(suffix, progress, ids)
    counting_allowance = counting_allowance - #ids
  end
end

-- Brings a subscription's progress up to date with its stream. `seen` is the stream as the owner last saw it.
local function locate(suffix, seen)
  local stream = stream_of(suffix)
  local info, progress = measure(stream), load_progress(suffix)
  local summary = info and progress and redis.pcall('XPENDING', stream, GROUP)
  if summary and summary.err and not summary.err:find('NOGROUP') then error(summary) end
  local tag = suffix == '' and info and follow_naming(info, not summary or summary.err).tag or nil
  if progress and (is_replaced(progress, info) or summary.err and (
    not info.first or before(progress.last, info.first) or (progress.tag or tag) ~= tag
  )) then
    lose_stream(suffix, progress, seen)
    progress = nil
  end
  if not info then
    redis.call('HDEL', PROGRESS, suffix)
    if suffix == '' then refuse_other_type(stream) end
    return nil
  end
  local pending
  if not progress then
    progress = join(stream, info)
  elseif summary.err then
    -- Someone destroyed the group, and with it the record of what is unfinished: everything goes again.
    outdated = outdated or is_attached(progress) and progress.open > 0
    progress = join(stream, info, 'earliest')
  else
    if seen and (info.added < seen.added or before(info.last, seen.last)) then rolled_back(request.revision) end
    pending, progress.open = summary[1], math.max(progress.open, summary[1])
    local group = not is_attached(progress) and groups_of(stream)[GROUP]
    if group and group.cursor ~= progress.cursor then adopt(progress, group, info) end
  end
  if not is_attached(progress) then
    progress.attachment, progress.swept, progress.stranded = request.attachment, '0-0', progress.open
  end
  if pending then count_unlisted(suffix, progress, progress.stranded - pending) end
  if progress.stranded > 0 then count_trimmed(stream, suffix, progress, info) end
  go_on_counting(stream, progress)
  count_losses(stream, suffix, progress, info)
  progress.added, progress.last, progress.tag = info.added, info.last, tag
  return progress, info
end

local function pending_after(stream, progress, count)
  if progress.open == 0 or not before(progress.swept, progress.cursor) then return {} end
  return redis.call('XPENDING', stream, GROUP, '(' .. progress.swept, progress.cursor, count)
end

local function save_progress(suffix, progress)
  local stream = stream_of(suffix)
  local stranded = progress.swept and pending_after(stream, progress, 1)[1]
  local summary = progress.open > 0 and redis.call('XPENDING', stream, GROUP)
  if summary and not stranded then
    count_unlisted(suffix, progress, math.min(progress.stranded or 0, progress.open - summary[1]))
  end
  progress.stranded = stranded and math.max(progress.stranded, 1) or 0
  progress.waiting_from = stranded and stranded[1] or id_after(stream, progress.cursor)
  -- While open entries are missing from the list, the oldest may be among them.
  if not summary or summary[1] >= progress.open then progress.oldest = summary and summary[2] or progress.waiting_from end
  local encoded = cjson.encode(progress)
  if encoded ~= select(2, load_progress(suffix)) then redis.call('HSET', PROGRESS, suffix, encoded) end
end

