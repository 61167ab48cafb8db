-- Whether the stream that `known` was taken from has been deleted, whether or not another has its name now.
local function is_replaced(known, now)
  if not now or now.added < known.added then return true end
  local none_survive = now.first and before(known.last, now.first)
  return none_survive and now.added - now.length < known.added
end

-- Whether Forebay made the topic's base stream. `marker` is the key that says so, and follows the stream's growth
-- so that it cannot pass to a stream that someone else makes under the same name.
local function is_ours(marker)
  local known = redis.call('GET', marker)
  if not known then return false end
  known = cjson.decode(known)
  local now = measure(KEYS[1])
  if is_replaced(known, now) then
    redis.call('DEL', marker)
    return false
  end
  if now.added ~= known.added then redis.call('SET', marker, cjson.encode({ added = now.added, last = now.last })) end
  return true
end

