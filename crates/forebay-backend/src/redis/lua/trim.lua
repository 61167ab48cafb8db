-- Trims streams, never taking what any group has yet to acknowledge. KEYS[2] marks a stream that Forebay made.
-- Returns whether it did, and Forebay's groups.

local NODE_ENTRIES = 100

-- The first entry that some group still needs (nil if none does), and whether the stream has a group at all.
local function first_needed(stream, members)
  local groups, first_kept = groups_of(stream), nil
  for _, member in ipairs(members) do
    if not groups[member] then return '0-0', true end
  end
  for name, group in pairs(groups) do
    local pending = group.pending > 0 and redis.call('XPENDING', stream, name)[2]
    local needed = pending and not before(group.cursor, pending) and pending or id_after(stream, group.cursor)
    if needed and (not first_kept or before(needed, first_kept)) then first_kept = needed end
  end
  return first_kept, next(groups) ~= nil
end

local function cap(stream, max_events, first_kept)
  local excess = redis.call('XLEN', stream) - max_events
  if excess <= 0 then return end
  if not first_kept then return redis.call('XTRIM', stream, 'MAXLEN', max_events) end
  -- Whole nodes go without being read; the rest is less than one.
  excess = excess - redis.call('XTRIM', stream, 'MINID', '~', first_kept, 'LIMIT', excess)
  if excess == 0 then return end
  local head = redis.call('XRANGE', stream, '-', first_kept, 'COUNT', math.min(excess, NODE_ENTRIES) + 1)
  if #head > 1 then redis.call('XTRIM', stream, 'MINID', head[#head][1]) end
end

-- Entry ids come from Redis's clock, so their age is judged by it too.
for _, limits in ipairs({ request.ours, request.theirs }) do
  local millis = limits.retention and now_micros() / 1000 - limits.retention
  limits.keep_from = millis and whole(math.max(millis, 0)) .. '-0'
end

local base_limits = is_ours(KEYS[2]) and request.ours or request.theirs
local members, base = redis.call('SUNION', MEMBERS, AFFECTED), measure(KEYS[1])
if base or redis.call('EXISTS', NAMING) == 1 then follow_naming(base, true) end
for _, suffix in ipairs(request.suffixes) do
  local stream, limits = stream_of(suffix), suffix == '' and base_limits or request.theirs
  local info = (limits.keep_from or limits.max_events) and measure(stream)
  if info and info.first then
    -- Ids that a producer chose itself may be no times at all.
    local expired = limits.keep_from and before(info.first, limits.keep_from) and not before(info.first, request.times_from)
    if expired or info.length > (limits.max_events or info.length) then
      local first_kept, subscribed = first_needed(stream, members)
      if expired then
        redis.call('XTRIM', stream, 'MINID', first_kept and before(first_kept, limits.keep_from) and first_kept or limits.keep_from)
      end
      if limits.max_events and subscribed then cap(stream, limits.max_events, first_kept) end
    end
  end
end
return { base_limits == request.ours and 1 or 0, members }
