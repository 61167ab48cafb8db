-- Settles events, then reads more. Dead letters follow the request in ARGV, three arguments each.

local CONSUMER = 'forebay'
-- Entries asked for at once, before their size is known.
local FIRST_CHUNK, LARGEST_CHUNK = 8, 64

local function settle()
  for index = 2, #ARGV, 3 do add_copy(LETTERS, unpack(ARGV, index, index + 2)) end
  call_with(request.tried, 'HSET', TRIES)
  call_with(request.untried, 'HDEL', TRIES)
  for _, id in ipairs(request.finished_copies) do
    local entry = entry_at(REDRIVEN, id)
    if entry then remove_copy(REDRIVEN, entry) end
  end
  for suffix, ids in pairs(request.finished) do
    if is_stream(stream_of(suffix)) then call_with(ids, 'XACK', stream_of(suffix), GROUP) end
    local progress = load_progress(suffix)
    if progress then
      progress.open = math.max(progress.open - #ids, 0)
      redis.call('HSET', PROGRESS, suffix, cjson.encode(progress))
    end
  end
end

local events_left, bytes_left, chunk = request.max, request.max_bytes, FIRST_CHUNK
-- Each is {suffix, entries, their tries}; the suffix of redriven letters is nil. Entries go as one string of MessagePack,
-- which costs Redis and Forebay far less than nested replies do.
local batches = {}

local function wanted()
  return bytes_left > 0 and math.min(events_left, chunk) or 0
end

local function hand_over(suffix, entries, handle_of)
  if #entries == 0 then return end
  local largest, handles = 1, {}
  for index = 1, #entries do
    local size = size_of(entries[index])
    bytes_left = bytes_left - size
    if size > largest then largest = size end
    if handle_of then handles[index] = handle_of(entries[index][1]) end
  end
  events_left = events_left - #entries
  chunk = math.max(1, math.min(LARGEST_CHUNK, math.floor(bytes_left / largest)))
  batches[#batches + 1] = { suffix, cmsgpack.pack(entries), handle_of and redis.call('HMGET', TRIES, unpack(handles)) or {} }
end

local function read_redriven(after)
  while wanted() > 0 do
    local entries = redis.call('XRANGE', REDRIVEN, '(' .. after, '+', 'COUNT', wanted())
    if #entries == 0 then return end
    hand_over(false, entries, function(id) return 'r' .. id end)
    after = entries[#entries][1]
  end
end

-- Claims what any consumer left pending. XCLAIM drops a trimmed entry silently, so those are counted here.
local function read_stranded(stream, suffix, progress)
  while wanted() > 0 do
    local ids, found = {}, {}
    for index, pending in ipairs(pending_after(stream, progress, wanted())) do ids[index] = pending[1] end
    if #ids == 0 then return end
    local entries = redis.call('XCLAIM', stream, GROUP, CONSUMER, 0, unpack(ids))
    hand_over(suffix, entries, function(id) return id .. suffix end)
    for _, entry in ipairs(entries) do found[entry[1]] = true end
    local gone = {}
    for _, id in ipairs(ids) do
      if not found[id] then gone[#gone + 1] = id end
    end
    lose_stranded(suffix, progress, gone)
    events_left = events_left - #gone
    progress.stranded, progress.swept = math.max(progress.stranded - #entries, 0), ids[#ids]
  end
end

local function read_new(stream, suffix, progress, info)
  local expected = progress.next
  while progress.next and wanted() > 0 do
    local count = wanted()
    local reply = redis.call('XREADGROUP', 'GROUP', GROUP, CONSUMER, 'COUNT', count, 'STREAMS', stream, '>')
    local entries = reply and reply[1][2] or {}
    if expected and (#entries == 0 or entries[1][1] ~= expected) then
      -- Another program has read from the group or moved it. What was just read is pending, and is swept up in order.
      outdated = outdated or #entries > 0 and not before(progress.cursor, entries[1][1])
      progress.stranded = progress.stranded + #entries
      return adopt(progress, groups_of(stream)[GROUP], info)
    end
    expected = nil
    if #entries == 0 then return end
    hand_over(suffix, entries)
    progress.cursor, progress.swept = entries[#entries][1], entries[#entries][1]
    progress.position, progress.open = progress.position + #entries, progress.open + #entries
    if #entries < count then return end
  end
end

check_fence()
settle()
if request.redriven_after then read_redriven(request.redriven_after) end
local progress_by_stream = {}
for _, query in ipairs(request.streams) do
  local suffix, stream = query.suffix, stream_of(query.suffix)
  local progress, info = locate(suffix, query.seen)
  if progress then
    if not progress.count and wanted() > 0 then
      read_stranded(stream, suffix, progress)
      read_new(stream, suffix, progress, info)
      progress.next = nil
      count_losses(stream, suffix, progress, info)
    end
    save_progress(suffix, progress)
    progress.counting, progress.deleted = progress.count ~= nil or counting_allowance <= 0, info.deleted
    progress_by_stream[suffix] = progress
  end
end
local adjustments = redis.call('LRANGE', ADJUSTMENTS, 0, -1)
return { cjson.encode(progress_by_stream), batches, adjustments, select(2, load_naming()), outdated and 1 or 0 }
