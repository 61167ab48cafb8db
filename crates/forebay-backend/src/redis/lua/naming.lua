-- An entry's id is unique only in its stream, so an event's id adds a tag to it. The record under NAMING has:
--
--   tag, plain_through           the base stream's tag, and the last entry that an earlier release named without one
--   key_tag, keys_plain_through  the same for all the streams of keys
--   first, digest, last          the base stream as last seen, to tell it from a later one that has the same ids

-- How long after its last announcement a server of an earlier release counts as running.
local EARLIER_RELEASE_MILLIS = 3000

local function read_naming()
  local saved = redis.call('GET', NAMING) or '{}'
  return cjson.decode(saved), saved
end

-- As `Naming::event_id` in ids.rs.
local function event_id(naming, id, suffix)
  local tag, plain_through = naming.tag, naming.plain_through
  if suffix ~= '' then tag, plain_through = naming.key_tag, naming.keys_plain_through end
  return (tag and before(plain_through or '0-0', id) and id .. '-' .. tag or id) .. suffix
end

local function save_naming(naming)
  local encoded = cjson.encode(naming)
  redis.call('SET', NAMING, encoded)
  return naming, encoded
end

local function fresh_tag()
  return redis.sha1hex(KEYS[1] .. ' ' .. whole(now_micros())):sub(1, 10)
end

local function retag(naming)
  naming.tag, naming.plain_through, naming.first, naming.last = fresh_tag(), nil, nil, nil
end

local function beside(name)
  return MEMBERS:sub(1, -#'groups' - 1) .. name
end

-- Such a server knows no tags, and every server must give an event the same id.
local function is_read_by_earlier_release()
  local offered = {}
  for _, text in ipairs(redis.call('HVALS', SERVERS)) do
    local server = cjson.decode(text)
    if not server.knows_tags and now_micros() / 1000 - server.at < EARLIER_RELEASE_MILLIS then
      for _, name in ipairs(server.subscriptions) do offered[name] = true end
    end
  end
  for _, group in ipairs(next(offered) and redis.call('SMEMBERS', MEMBERS) or {}) do
    if offered[redis.call('HGET', beside('state:' .. group), 'subscription')] then return true end
  end
  return false
end

-- Returns the record and its text, having made it if there was none. It is empty while tags must wait.
local function load_naming()
  local naming, saved = read_naming()
  if naming.tag or is_read_by_earlier_release() then return naming, saved end
  retag(naming)
  naming.key_tag = naming.tag
  if redis.call('EXISTS', MEMBERS, beside('created')) > 0 then
    local info = measure(KEYS[1])
    naming.plain_through = info and info.last
    naming.keys_plain_through = whole(now_micros() / 1000) .. '-18446744073709551615'
  end
  return save_naming(naming)
end

-- Changes the tag if the base stream, now as `info` says, was made again with ids that the last one had. One that starts
-- at the very same id is told by its first entry's fields, which are compared only if it `may_be_new`.
local function follow_naming(info, may_be_new)
  local naming = load_naming()
  if not naming.tag then return naming end
  local first, digest = info and info.first, naming.digest
  if first and (may_be_new or first ~= naming.first) then digest = redis.sha1hex(cmsgpack.pack(entry_at(KEYS[1], first))) end
  if first and naming.last and not before(naming.last, first) then
    local has_gone_back = not naming.first or before(first, naming.first) or before(info.last, naming.last)
    if has_gone_back or first == naming.first and digest ~= naming.digest then retag(naming) end
  end
  local last = info and before(naming.last or '0-0', info.last) and info.last or naming.last
  if first == naming.first and last == naming.last then return naming end
  naming.first, naming.digest, naming.last = first, digest, last
  return save_naming(naming)
end

