-- Gives a new subscription its groups. For an owner, also shuts out any earlier attachment, makes up for what Redis has
-- lost of `request.remembered`, and returns the state.

local remembered = request.remembered

-- How many of the entries ever added to a stream lie at or before `last`; nil if that takes too long to count.
local function added_through(stream, info, last)
  if not before(last, info.last) then return info.added end
  if not info.first or before(last, info.first) then return info.added - info.length end
  if entry_at(stream, last) or not before(info.deleted, last) then return math.huge end
  local later = { position = info.added, count = { after = last, through = info.last } }
  go_on_counting(stream, later)
  return not later.count and later.position or nil
end

-- How many of the entries that the owner had `seen` are gone as if they had never been added.
local function vanished(seen)
  local stream, progress = stream_of(seen.suffix), load_progress(seen.suffix)
  local info = measure(stream)
  if not (info and groups_of(stream)[GROUP]) then
    -- With the progress still there, only the stream or the group was deleted, and `locate` sees to that.
    if progress then return 0 end
    if not info or not info.first or before(seen.last, info.first) then return seen.added end
  end
  return seen.added - (added_through(stream, info, seen.last) or progress and progress.added or 0)
end

-- What was finished stays counted, though it may come again. Of what has vanished, all that may have been unfinished is lost.
local function make_up(revision)
  local has_lost = revision < remembered.revision
  if has_lost then
    redis.call('HSET', STATE, 'account', remembered.totals)
    redis.call('DEL', ADJUSTMENTS)
    adjust({ kind = 'lost', count = remembered.copies - redis.call('XLEN', REDRIVEN), suffix = '' })
  end
  for _, seen in ipairs(remembered.streams) do
    local count = math.min(vanished(seen), seen.unfinished)
    adjust({ kind = 'lost', count = count, suffix = seen.suffix, after = seen.after, before = seen.before })
    has_lost = has_lost or count > 0
  end
  return has_lost
end

if request.attachment then check_lease() end
local _, naming = load_naming()
local revision = tonumber(redis.call('HGET', STATE, 'revision')) or 0
local is_affected = redis.call('SREM', AFFECTED, GROUP) == 1
-- A higher revision is the work of a later owner, or of a call whose answer was lost.
local has_lost = remembered and revision <= remembered.revision and make_up(revision)
if has_lost then revision = remembered.revision end
if has_lost or is_affected then redis.call('HSET', STATE, 'inexact', 1) end

if redis.call('HSETNX', STATE, 'subscription', request.subscription) == 1 then
  -- `start` applies only once, and a subscription that is really new is ahead of any earlier one of its name.
  local start = (has_lost or is_affected) and 'earliest' or request.start
  if not (has_lost or is_affected) then revision = now_micros() end
  redis.call('SADD', MEMBERS, GROUP)
  redis.call('HSET', STATE, 'revision', whole(revision))
  for _, suffix in ipairs(request.suffixes) do
    local info = measure(stream_of(suffix))
    if info then save_progress(suffix, join(stream_of(suffix), info, start)) end
  end
end
if not request.attachment then return nil end

redis.call('HSET', STATE, 'attachment', request.attachment, 'revision', whole(revision + 1))
local totals, repairs, inexact = unpack(redis.call('HMGET', STATE, 'account', 'repairs', 'inexact'))
return {
  totals, repairs, naming, redis.call('HKEYS', PROGRESS), redis.call('XLEN', REDRIVEN), redis.call('XLEN', LETTERS),
  revision + 1, inexact and 1 or 0, has_lost and 1 or 0,
}
