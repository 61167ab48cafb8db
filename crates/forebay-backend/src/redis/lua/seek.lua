-- Moves a subscription to the first entry at or after `request.to`, or else to the end. The next attachment finishes
-- the counting. Returns 0 if `request.event` names an entry that is not there. With `request.back` it skips nothing.

local to = request.to

local function pending_before(stream, id)
  local summary = redis.call('XPENDING', stream, GROUP)
  if summary[1] == 0 or not id or before(summary[3], id) then return summary[1] end
  local count, from = 0, '-'
  repeat
    local pending = redis.call('XPENDING', stream, GROUP, from, '(' .. id, 1000)
    count = count + #pending
    from = #pending > 0 and '(' .. pending[#pending][1]
  until #pending < 1000
  return count
end

-- The first entry at the new position, if any, and the cursor that lies just before it.
local function position_in(stream, info)
  local first = to and redis.call('XRANGE', stream, to, '+', 'COUNT', 1)[1]
  local behind = first and redis.call('XREVRANGE', stream, '(' .. first[1], '-', 'COUNT', 1)[1]
  return first, not first and info.last or behind and behind[1] or '0-0'
end

-- The owner's copies go with this attachment, so an entry of which there is nothing else is lost.
local function locate_to_move(suffix)
  local progress, info = locate(suffix)
  if progress then count_unlisted(suffix, progress, progress.open - redis.call('XPENDING', stream_of(suffix), GROUP)[1]) end
  return progress, info
end

local function move_back(suffix)
  local stream = stream_of(suffix)
  local progress, info = locate_to_move(suffix)
  if not progress then return end
  local first, cursor = position_in(stream, info)
  if not first or before(progress.cursor, first[1]) then return save_progress(suffix, progress) end
  repeat
    local ids, handles = {}, {}
    for index, pending in ipairs(redis.call('XPENDING', stream, GROUP, first[1], '+', 1000)) do
      ids[index], handles[index] = pending[1], pending[1] .. suffix
    end
    call_with(ids, 'XACK', stream, GROUP)
    call_with(handles, 'HDEL', TRIES)
  until #ids < 1000
  -- A pending entry that has been trimmed must stay behind the cursor, where it is found and counted as lost.
  local kept = redis.call('XPENDING', stream, GROUP)
  if kept[1] > 0 and before(cursor, kept[3]) then cursor = kept[3] end
  redis.call('XGROUP', 'SETID', stream, GROUP, cursor)

  local moved = { open = kept[1], added = info.added, last = info.last }
  moved.start = progress.start and (before(cursor, progress.start) and cursor or progress.start)
  start_counting(moved, cursor, info)
  save_progress(suffix, moved)
end

local function move(suffix)
  local stream = stream_of(suffix)
  local progress, info = locate_to_move(suffix)
  if not progress then return end
  local first, cursor = position_in(stream, info)
  adjust({ kind = 'skipped', count = pending_before(stream, first and first[1]) })
  -- SETID would keep the pending entries.
  redis.call('XGROUP', 'DESTROY', stream, GROUP)
  redis.call('XGROUP', 'CREATE', stream, GROUP, cursor)

  local moved = { open = 0, added = info.added, last = info.last }
  start_counting(moved, cursor, info)
  if moved.count then
    moved.count.skipping_from = progress.position
  else
    adjust({ kind = 'skipped', count = moved.position - progress.position })
  end
  save_progress(suffix, moved)
end

-- A redriven letter before the new position is skipped; one after it gives way to its original, if that is still there.
local function drop_redriven()
  local skipped, entry, naming = 0, copy_after(REDRIVEN, '0-0'), read_naming()
  while entry do
    local id, suffix = entry[2][2]:match('^(%d+-%d+)[^:]*(.*)')
    local is_skipped = not to or before(id, to)
    if is_skipped then skipped = skipped + 1 end
    local has_original = event_id(naming, id, suffix) == entry[2][2] and entry_at(stream_of(suffix), id)
    if is_skipped or has_original then remove_copy(REDRIVEN, entry) end
    entry = copy_after(REDRIVEN, entry[1])
  end
  adjust({ kind = 'skipped', count = skipped })
end

check_fence()
if request.event and not entry_at(stream_of(request.event), to) then return 0 end
if request.back then
  for _, suffix in ipairs(request.suffixes) do move_back(suffix) end
else
  for _, suffix in ipairs(request.suffixes) do move(suffix) end
  drop_redriven()
  redis.call('UNLINK', TRIES)
end
redis.call('HDEL', STATE, 'attachment')
return 1
